"""Reading an upload as training will, in a process of its own.

A large or compressed file then takes neither the server's memory nor its event loop's time.
"""

import asyncio
import json
import sys
from pathlib import Path

from ...runtime.repository import Repository
from ...tasks.errors import InputError, MaskwellError
from ...tasks.readers.files import convert_rows, read_examples, read_labelled_rows
from ...tasks.readers.labels import find_labels
from ...tasks.readers.options import Notify
from ...tasks.registry import new_settings
from ...tasks.settings import DecodingDefaults, GenerationSettings, SpecialTokens, TaskSettings
from .record import TrainedTask
from .store import Job

_ANY_LENGTH = 512  # the readers use nothing of a model but its task and labels


async def check_files(draft: Job) -> list[str]:
    """The readers' notes, or their error."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", __name__, draft.folder),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,  # a traceback could quote the user's text
    )
    try:
        output, _ = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
    if process.returncode:
        raise InputError("the file could not be read; it may be damaged, or too large for memory")
    verdict = json.loads(output)
    if "error" in verdict:
        raise InputError(verdict["error"])
    return list(verdict["notes"])


def _read(draft: Job, notify: Notify) -> None:
    record = draft.read()
    train, options = draft.folder / record.files["train"].stored_as, record.settings.reading()
    rows = read_labelled_rows(train, _settings(record.task), options, notify)
    labels: tuple[str, ...] = ()
    if record.task != "generation":
        labels = find_labels(record.task, [row.label for row in rows], train)
    settings = _settings(record.task, labels)
    convert_rows(train, rows, settings, notify)
    notify(f"train has {len(rows):,} examples")
    if dev := draft.upload(record, "dev"):
        notify(f"dev has {len(read_examples(dev, settings, options, notify)):,} examples")


def _settings(task: TrainedTask, labels: tuple[str, ...] = ()) -> TaskSettings:
    if task != "generation":
        return new_settings(task, _ANY_LENGTH, labels)
    return GenerationSettings(
        max_length=_ANY_LENGTH,
        special=SpecialTokens(start=0, end=0),
        defaults=DecodingDefaults(max_new_tokens=_ANY_LENGTH),
        cache=(1, 1, 1),
    )


def _main(folder: Path) -> None:
    draft, notes = Job(folder, Repository(folder)), list[str]()
    try:
        _read(draft, notes.append)
        print(json.dumps({"notes": list(dict.fromkeys(map(draft.plain, notes)))}))
    except MaskwellError as error:
        print(json.dumps({"error": draft.plain(error)}))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
