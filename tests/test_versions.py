"""Versions that come and go under a running server, in process and on a real Triton."""

import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import pytest
import tritonclient.grpc
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from maskwell.export.publishing import publish
from maskwell.runtime import ModelError, load
from maskwell.runtime.errors import ConflictError
from maskwell.runtime.repository import Repository
from maskwell.runtime.versions import remove, roll_back

from . import stack
from .support import ROOT, assert_refused, free_port, run, serving, snapshot, wait_until

ADMIN, USER = ({"Authorization": f"Bearer {key}"} for key in ("admin-key", "user-key"))
TEXT = "Marie Curie moved to Paris."
QUICK = {"MASKWELL_WATCH_EVERY_S": "0.05", "MASKWELL_TRITON_IDLE_S": "4"}


def add(source, root, name, damage=None):
    """Publish a copy of an exported model's first version."""
    copy = shutil.copytree(source / "1", root.parent / "copy", copy_function=shutil.copy)
    if damage:
        os.truncate(copy / damage, 100)
    return publish(copy, Repository(root), name)


@pytest.fixture
def root(repository, tmp_path):
    for task in ("classification", "multi-label", "regression"):
        add(repository / task, tmp_path / "repository", "mine")
    return tmp_path / "repository"


def live(root):
    with load("mine", root) as predictor:
        return predictor.version


def test_a_rollback_goes_either_way_and_deletes_nothing(root, repository):
    store, before = Repository(root), snapshot(root / "mine/3")

    def tritons_choice():
        config = text_format.Parse((root / "mine/config.pbtxt").read_text(), ModelConfig())
        return list(config.version_policy.specific.versions)

    assert (roll_back(store, "mine"), live(root), tritons_choice()) == (2, 2, [2])
    assert (roll_back(store, "mine"), live(root), tritons_choice()) == (1, 1, [1])
    with pytest.raises(ConflictError, match="no version before 1"):
        roll_back(store, "mine")
    assert roll_back(store, "mine", 3, change_task=True) == 3
    assert (live(root), tritons_choice()) == (3, [])
    assert snapshot(root / "mine/3") == before
    roll_back(store, "mine", 1, change_task=True)
    assert (add(repository / "ner", root, "mine"), live(root), tritons_choice()) == (4, 4, [])
    assert roll_back(store, "mine") == 1  # and not to those that were rolled back


def test_a_removed_versions_number_is_not_given_out_again(root, repository):
    store = Repository(root)
    with pytest.raises(ConflictError, match="roll back first"):
        remove(store, "mine", 3)
    roll_back(store, "mine")
    remove(store, "mine", 3)
    assert add(repository / "ner", root, "mine") == 4


def test_a_history_of_format_1_opens_and_a_damaged_one_is_named(root):
    """The file is frozen. If this fails, write a migration."""
    shutil.copy(ROOT / "tests/data/versions-1.json", root / "mine/versions.json")
    assert (live(root), Repository(root).history("mine").highest) == (2, 7)
    for content in ("{", '{"format_version": 2}'):
        (root / "mine/versions.json").write_text(content)
        with pytest.raises(ModelError, match=r"versions\.json cannot be read"):
            live(root)


def test_the_models_command(root):
    def models(*arguments):
        return run("models", *arguments, "--repository", root, input="")

    (root / "theirs/1").mkdir(parents=True)
    assert models("rollback", "mine").stdout == "Version 2 of mine is live\n"
    rows = [line.split() for line in models("list").stdout.splitlines()[1:]]
    assert [row[1:5] for row in rows] == [
        ["3", "rolled-back", "regression", "int8"],
        ["2", "live", "multi-label", "int8"],
        ["1", "earlier", "classification", "int8"],
    ]
    assert rows[2][-1].endswith("/classification")
    [listed] = json.loads(models("list", "--json").stdout)
    assert "passed" in listed["versions"][0]["fidelity"]["verdict"]
    assert_refused(models("rollback", "mine", "--to=9"), "no version 9")
    assert_refused(models("remove", ".."), "cannot name a model")
    assert_refused(models("remove", "theirs"), "left alone")
    assert models("remove", "mine").returncode == 0
    assert [path.name for path in root.glob("*/")] == ["theirs"]


@contextmanager
def started(root, *arguments, **settings):
    arguments += ("--repository", root, "--admin-key=admin-key", "--api-key=user-key")
    with serving(*arguments, environment=QUICK | settings) as server:
        server.root = root
        yield server


@pytest.fixture(scope="module", params=["in process", "triton"])
def server(request, tmp_path_factory):
    """Two workers, started on a repository that is empty."""
    root, port, grpc_port = tmp_path_factory.mktemp("served") / "models", free_port(), free_port()
    root.mkdir()
    arguments = ["--workers=2", "--grpc-port", grpc_port]
    with ExitStack() as running:
        if request.param == "triton":
            running.enter_context(stack.triton(root, port, MASKWELL_THREADS="1"))
            arguments += ["--triton", f"127.0.0.1:{port}"]
        server = running.enter_context(started(root, *arguments))
        server.grpc_port, server.triton = grpc_port, request.param == "triton" and port
        assert stack.is_ready(server.url)
        yield server


def ask(server, name, text=TEXT, **body):
    url = f"{server.url}/models/{name}"
    return httpx.post(url, json={"inputs": text, **body}, headers=USER, timeout=120)


def logged(server, event, **fields):
    lines = [json.loads(x) for x in server.output().splitlines() if x[:1] + x[-1:] == "{}"]
    return [each for each in lines if ({"event": event} | fields).items() <= each.items()]


@contextmanager
def going_live(server, name, workers=2):
    """Waits until every worker has switched."""
    before = len(logged(server, "version_live", model=name))
    yield
    wait_until(
        lambda: len(logged(server, "version_live", model=name)) == before + workers, name, 90
    )


@contextmanager
def steady_load(server, name, clients=3):
    replies, stop = [], threading.Event()

    def client():
        with httpx.Client(base_url=server.url, headers=USER | {"Connection": "close"}) as http:
            while not stop.wait(0.01) and len(replies) < 50_000:
                replies.append(http.post(f"/models/{name}", json={"inputs": TEXT}, timeout=120))

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client) for _ in range(clients)]
        try:
            yield replies
        finally:
            stop.set()
        for each in running:
            each.result()


def expected(root, name, version):
    with load(name, root, version=version) as predictor:
        return predictor.predict([TEXT])


def test_switches_under_load_fail_no_request_and_mix_no_answers(server, repository):
    sources, store = [repository / "classification", repository / "multi-label"], server.root
    with going_live(server, "busy"):
        add(sources[0], store, "busy")
    with steady_load(server, "busy") as replies:
        for switch in range(3 if server.triton else 20):  # Triton takes seconds for each
            with going_live(server, "busy"):
                if switch % 3 == 2:
                    roll_back(Repository(store), "busy")
                else:
                    add(sources[(switch + 1) % 2], store, "busy")
    assert {each.status_code for each in replies} == {200}
    answers = {(int(each.headers["X-Model-Version"]), each.text) for each in replies}
    assert len(answers) > 1
    for version, text in answers:
        assert json.loads(text) == expected(store, "busy", version)

    if server.triton:
        with tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{server.triton}") as triton:

            def held():
                index = triton.get_model_repository_index().models
                return [x.version for x in index if x.name == "busy" and x.state == "READY"]

            wait_until(lambda: held() == ["2"], "the others to be unloaded", 60)
            assert ask(server, "busy").is_success
            remove(Repository(store), "busy")
            wait_until(lambda: not held(), "the model to be unloaded", 60)


def test_a_broken_version_is_reported_until_it_is_mended(server, repository):
    with going_live(server, "frail"):
        add(repository / "classification", server.root, "frail")
    add(repository / "regression", server.root, "frail", damage="model.onnx")
    wait_until(lambda: len(logged(server, "version_broken", model="frail")) >= 2, "the reports", 60)
    assert ask(server, "frail").headers["X-Model-Version"] == "1"
    assert ask(server, "frail:2").status_code == 503
    assert stack.is_ready(server.url)
    [broken] = httpx.get(f"{server.url}/models", headers=USER).json()["broken"]
    assert (broken["version"], "export the model again" in broken["problem"]) == (2, True)
    wait_until(lambda: stack.metric(server.url, "broken_versions", USER) == 1, "the gauge", 10)

    with going_live(server, "frail"):
        shutil.copy(repository / "regression/1/model.onnx", server.root / "frail/2/mended")
        (server.root / "frail/2/mended").replace(server.root / "frail/2/model.onnx")
    assert ask(server, "frail").json() == expected(server.root, "frail", 2)

    # Neither damage to what is loaded, nor a new model that is broken, disturbs the rest.
    (server.root / "frail/2/tokenizer.json").unlink()
    add(repository / "ner", server.root, "stillborn", damage="model.onnx")
    wait_until(lambda: len(logged(server, "version_broken", model="stillborn")) >= 2, "both", 60)
    assert ask(server, "frail").headers["X-Model-Version"] == "2"
    assert (ask(server, "stillborn").status_code, stack.is_ready(server.url)) == (503, True)


def test_a_caller_can_pin_a_version_on_every_route(server, repository):
    for task in ("classification", "ner"):
        with going_live(server, "pinned"):
            add(repository / task, server.root, "pinned")
    [first] = expected(server.root, "pinned", 1)
    assert ask(server, "pinned:1").json() == [first]
    body = {"text": TEXT, "model": "pinned:1"}
    assert httpx.post(f"{server.url}/classify", json=body, headers=USER, timeout=60).json() == first
    metadata = [("authorization", USER["Authorization"])]
    reply = stack.call_grpc(
        server.grpc_port, "Classify", metadata, model="pinned:1", inputs=[{"text": TEXT}]
    )
    assert reply.results[0].labels[0].score == first[0]["score"]
    assert ask(server, "pinned").headers["X-Model-Version"] == "2"
    for wrong in ("pinned:3", "pinned:0", "pinned:x", "pinned:" + "9" * 5000, "other:1", "..:1"):
        assert ask(server, wrong).status_code == 404


def test_the_routes_of_versions_need_the_admin_key(root):
    routes = [("GET", "mine/versions"), ("POST", "mine/rollback"), ("DELETE", "mine")]
    with started(root) as server, httpx.Client(base_url=f"{server.url}/models/") as http:
        for method, path in routes:
            for headers in ({}, USER):
                assert http.request(method, path, headers=headers).status_code == 401
        http.headers = ADMIN
        assert http.get(f"{server.url}/fine-tunes").json()["error"].endswith("--fine-tuning")
        states = [each["state"] for each in http.post("mine/rollback").json()["versions"]]
        assert states == ["rolled-back", "live", "earlier"]
        assert http.post("mine", json={"inputs": TEXT}).headers["X-Model-Version"] == "2"
        assert http.post("mine/rollback", json={"version": "3"}).status_code == 422
        assert http.post("mine/rollback", json={"version": 9}).status_code == 404
        assert http.delete("/mine:2").status_code == 409
        assert http.delete("%2E%2E").status_code == 422
        assert http.delete("/mine:3").is_success
        assert http.delete("mine").is_success
        assert (ask(server, "mine").status_code, list(root.glob("*/"))) == (404, [])


def test_without_an_admin_key_they_are_off_and_a_start_falls_back(root):
    os.truncate(root / "mine/3/model.onnx", 100)
    with serving("--repository", root) as server:
        assert ask(server, "mine").headers["X-Model-Version"] == "2"
        for method, path in [("POST", "models/mine/rollback"), ("GET", "fine-tunes")]:
            reply = httpx.request(method, f"{server.url}/{path}", headers=ADMIN)
            assert (reply.status_code, "--admin-key" in reply.json()["error"]) == (404, True)


def test_a_stream_ends_on_its_version_which_is_then_let_go(every_task, tmp_path):
    root, endless = tmp_path / "repository", {"min_new_tokens": 250, "max_new_tokens": 250}
    add(every_task / "generation", root, "mine")
    with started(root, MASKWELL_PIN_IDLE_S="0.01") as server, ThreadPoolExecutor(2) as pool:
        [worker] = stack.http_workers(server)

        def holds(version):
            return any(f"mine/{version}/" in each.path for each in worker.memory_maps())

        alone = ask(server, "mine", parameters=endless).json()
        assert holds(1)
        many = pool.submit(ask, server, "mine", [TEXT] * 200, parameters=endless)
        stream = pool.submit(ask, server, "mine", parameters=endless, stream=True)
        counted = {"stage": "tokenising", "version": "1"}
        wait_until(lambda: stack.metric(server.url, "stage_seconds_count", USER, **counted) == 3, 3)
        with going_live(server, "mine", workers=1):
            add(every_task / "classification", root, "mine")
        assert not many.done()
        assert many.result().json() == alone * 200
        last = json.loads(stream.result().text.split("data: ")[-1])
        assert last["generated_text"] == alone[0]["generated_text"]
        wait_until(lambda: not holds(1), "its files to be unmapped", 30)

        threads = worker.num_threads()
        assert ask(server, "mine:1", parameters=endless).json() == alone
        wait_until(lambda: not holds(1) and worker.num_threads() <= threads + 2, "a pin to end", 30)
