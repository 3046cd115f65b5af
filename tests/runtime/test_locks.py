"""Folders' locks, between hosts and beside the first release."""

import errno
import fcntl
import os
import stat

import pytest

from maskwell.runtime.repository.storage import locked


def assert_is_held(folder):
    with pytest.raises(BlockingIOError), locked(folder, wait=False):
        pass


def test_it_holds_where_only_files_locks_are_shared(tmp_path, monkeypatch):
    """As between two hosts on NFS, where an exclusive lock also needs write access."""
    flock = fcntl.flock

    def over_nfs(descriptor, operation):
        if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            assert fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDWR
            flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", over_nfs)
    tmp_path.chmod(0o770)
    with locked(tmp_path):
        assert_is_held(tmp_path)
    with locked(tmp_path, wait=False):
        assert [stat.S_IMODE(x.stat().st_mode) for x in tmp_path.iterdir()] == [0o660]


def test_it_takes_turns_with_a_process_that_locks_only_the_folder(tmp_path):
    theirs = os.open(tmp_path, os.O_RDONLY)
    with locked(tmp_path), pytest.raises(BlockingIOError):
        fcntl.flock(theirs, fcntl.LOCK_EX | fcntl.LOCK_NB)
    fcntl.flock(theirs, fcntl.LOCK_EX)
    assert_is_held(tmp_path)
    os.close(theirs)


def test_a_read_only_folder_is_still_locked_on_its_host(tmp_path, monkeypatch):
    open_file = os.open

    def read_only(path, flags, *mode):
        if flags & os.O_RDWR:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return open_file(path, flags, *mode)

    monkeypatch.setattr(os, "open", read_only)
    with locked(tmp_path):
        assert_is_held(tmp_path)
