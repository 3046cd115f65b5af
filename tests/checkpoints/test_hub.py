"""Downloads, from a mirror on loopback that serves files and no listing."""

import re
import shutil
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from maskwell.checkpoints.checkpoint import open_checkpoint
from maskwell.checkpoints.source import CheckpointError
from tests.helpers import tiny
from tests.helpers.back_ends import assert_matches
from tests.helpers.folders import edit_json, notes_on
from tests.helpers.stack import offline_hub

MAIN, OLDER = "a" * 40, "b" * 40


class Mirror(BaseHTTPRequestHandler):
    def do_HEAD(self):
        site = self.server.site
        site.asked.append(self.path)
        found = re.fullmatch(r"/tiny/(\w+)/resolve/(\w+)/(.+)", self.path)
        name, revision, file = found.groups() if found else ("", "", "")
        commit = {"main": MAIN, "v1": OLDER}.get(revision, revision)
        path = site.root / name / commit / file
        if name == "gated":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if file in site.forbidden:
            return self.reply(403)
        if found and commit not in (MAIN, OLDER):
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if not path.is_file():
            named = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
            return self.reply(404, named if found and site.explains else {})
        body = path.read_bytes()
        return self.reply(200, {"X-Repo-Commit": commit, "ETag": sha1(body).hexdigest()}, body)

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def reply(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(checkpoints, tmp_path, monkeypatch):
    """tiny/model is a classifier, and at v1 it was a tagger."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        site = SimpleNamespace(root=tmp_path / "site", asked=[], forbidden=[], explains=False)
        site.main = shutil.copytree(checkpoints / "classification", site.root / "model" / MAIN)
        shutil.copytree(checkpoints / "ner", site.root / "model" / OLDER)
        server.site, url = site, f"http://127.0.0.1:{server.server_port}"

        def stop():
            server.shutdown()
            server.server_close()

        site.stop = stop
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield site
        server.shutdown()


@pytest.mark.parametrize("explains", [False, True])
def test_files_are_fetched_by_name_from_one_commit(mirror, tmp_path, explains):
    mirror.explains = explains
    model = tiny.save_checkpoint(mirror.main)
    (mirror.main / "model.safetensors").unlink()
    model.save_pretrained(mirror.main, max_shard_size="30KB")
    (mirror.main / "pytorch_model.bin").write_text("never fetched")
    assert_matches(model, "tiny/model", tmp_path)
    assert open_checkpoint("tiny/model").source.revision == MAIN
    assert {path for path in mirror.asked if MAIN not in path} == {
        "/tiny/model/resolve/main/config.json"
    }
    assert not any(path.endswith(".bin") for path in mirror.asked)


def test_a_revision_follows_an_at_sign(mirror):
    for revision in ("v1", OLDER):
        checkpoint = open_checkpoint(f"tiny/model@{revision}")
        assert (checkpoint.settings.task, checkpoint.source.revision) == ("ner", OLDER)
        assert checkpoint.source.name == f"tiny/model@{revision}"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("tiny/gated", "gated.*accept its terms.*HF_TOKEN"),
        ("tiny/model@v9", "no such revision"),
        ("tiny/other", "could not be downloaded.*no config.json"),
    ],
)
def test_a_failed_download_gives_its_reason(mirror, name, message):
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(name)


def test_a_file_that_fails_to_arrive_is_not_taken_for_absent(mirror):
    mirror.forbidden.append("adapter_config.json")
    with pytest.raises(CheckpointError, match=r"could not be downloaded.*403"):
        open_checkpoint("tiny/model")


def test_an_unusable_model_is_refused_before_its_weights_are_fetched(mirror):
    edit_json(mirror.main / "config.json", quantization_config={"load_in_8bit": True})
    with pytest.raises(CheckpointError, match="quantization_config"):
        open_checkpoint("tiny/model")
    assert not any("safetensors" in path for path in mirror.asked)


def test_the_cache_serves_when_the_hub_is_gone(mirror):
    assert not notes_on("tiny/model")
    mirror.stop()
    assert "only the files of tiny/model in the cache" in notes_on("tiny/model")


def test_offline_mode_asks_for_nothing(mirror, checkpoints, tmp_path, monkeypatch):
    offline_hub(tmp_path / "cache", saved=checkpoints / "ner")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_checkpoint("tiny/saved").settings.task == "ner"
    with pytest.raises(CheckpointError, match=r"could not be downloaded.*offline"):
        open_checkpoint("tiny/model")
    assert not mirror.asked
