"""A real `maskwell serve`, driven by real clients."""

import json
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor

import bentoml
import httpx
import psutil
import pytest
from huggingface_hub import InferenceClient

from maskwell.runtime import load
from tests.helpers.native import USUAL_RUNNER
from tests.helpers.support import serving

TEXT = "😀 Marie Curie moved from Warsaw to Paris."
QUESTION = {"question": "Where did she move?", "context": TEXT}
LIMITS = {
    "MASKWELL_MAX_BODY_BYTES": "200000",
    "MASKWELL_MAX_REQUEST_INPUTS": "100",
    "MASKWELL_MAX_REQUEST_TOKENS": "5000",
}


@pytest.fixture(scope="module")
def server(repository):
    with serving("--repository", repository, environment=LIMITS) as running:
        yield running
        assert "Traceback" not in running.output()
        assert "secret" not in running.output()


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=server.url, timeout=60) as client:
        yield client


@pytest.fixture(scope="module")
def expected(repository):
    def predict(name, item, **parameters):
        with load(name, repository) as predictor:
            return predictor.predict([item], **parameters)[0]

    return predict


@pytest.mark.parametrize("name", ["classification", "multi-label", "regression", "ner", "qa"])
def test_reply_shapes(http, expected, name):
    item = QUESTION if name == "qa" else TEXT
    result = expected(name, item)
    lone = http.post(f"/models/{name}", json={"inputs": item})
    assert lone.json() == (result if name in ("ner", "qa") else [result])
    assert lone.headers["X-Model-Version"] == "1"
    # Enough inputs to be tokenised off the event loop.
    assert http.post(f"/models/{name}", json={"inputs": [item] * 40}).json() == [result] * 40
    assert http.post(f"/models/{name}", json={"inputs": []}).json() == []


def test_the_hugging_face_client_with_every_parameter_that_it_sends(server, expected):
    def call(name, method, *arguments, **parameters):
        client = InferenceClient(f"{server.url}/models/{name}", token="unused")
        return getattr(client, method)(*arguments, **parameters)

    options = {"top_k": 2, "function_to_apply": "sigmoid"}
    labels = call("classification", "text_classification", TEXT, **options)
    assert list(map(dict, labels)) == expected("classification", TEXT, **options)

    options = {"aggregation_strategy": "simple", "ignore_labels": ["LOC"], "stride": 16}
    entities = call("ner", "token_classification", TEXT, **options)
    assert [e.word for e in entities] == [e["word"] for e in expected("ner", TEXT, **options)] != []

    assert dict(call("qa", "question_answering", **QUESTION)) == expected("qa", QUESTION)
    options = {
        "align_to_words": True,
        "doc_stride": 8,
        "handle_impossible_answer": False,
        "max_answer_len": 5,
        "max_question_len": 20,
        "max_seq_len": 64,
        "top_k": 3,
    }
    answers = call("qa", "question_answering", **QUESTION, **options)
    assert list(map(dict, answers)) == expected("qa", QUESTION, **options)


def test_the_bentoml_client(server, expected):
    with bentoml.SyncHTTPClient(server.url) as client:
        pair = {"text": TEXT, "text_pair": "She moved."}
        assert client.classify(**pair, model="multi-label") == expected("multi-label", pair)
        assert client.ner(TEXT) == expected("ner", TEXT)
        assert client.qa(**QUESTION) == expected("qa", QUESTION)
        assert client.qa(**QUESTION, top_k=2) == expected("qa", QUESTION, top_k=2)
        with pytest.raises(bentoml.exceptions.BentoMLException, match="set model to one of"):
            client.classify(TEXT)


def test_listing_health_and_the_openapi_document(http):
    models = {model["name"]: model for model in http.get("/models").json()["models"]}
    assert models["qa"] == http.get("/models/qa").json()
    assert models["multi-label"]["labels"] == ["late", "damaged"]
    assert (models["ner"]["precision"], models["ner"]["runner"]) == ("int8", USUAL_RUNNER)
    assert [http.get(path).status_code for path in ("/readyz", "/livez")] == [200, 200]
    assert {"/classify", "/qa", "/ner"} <= set(http.get("/docs.json").json()["paths"])
    assert "<script" not in http.get("/").text


def test_the_printed_curl_lines_work(server, http):
    lines = [line for line in server.output().splitlines() if line.startswith("  curl")]
    assert len(lines) == 6
    for line in lines:
        assert json.loads(subprocess.check_output([*shlex.split(line), "--silent", "--fail"]))


def test_it_listens_on_loopback_only_with_telemetry_off(server):
    processes = psutil.Process(server.process.pid).children(recursive=True)
    addresses = {
        connection.laddr.ip
        for process in processes
        for connection in process.net_connections()
        if connection.status == "LISTEN"
    }
    assert addresses == {"127.0.0.1"}
    assert all(process.environ()["BENTOML_DO_NOT_TRACK"] == "True" for process in processes)


def body(inputs, **parameters):
    return json.dumps({"inputs": inputs, "parameters": parameters})


BAD_REQUESTS = {
    "not JSON": ("/models/ner", "secret", 400, "not UTF-8 JSON"),
    "not UTF-8": ("/models/ner", b'{"inputs": "\xff"}', 400, "not UTF-8 JSON"),
    "no object": ("/models/ner", "[]", 400, "the body is a list"),
    "no inputs": ("/models/ner", "{}", 400, "'inputs' is missing"),
    "field": ("/models/ner", '{"input": "a"}', 400, "unknown field 'input'"),
    "parameters": ("/models/ner", '{"inputs": "a", "parameters": 1}', 400, "is a number"),
    "nesting": ("/models/ner", '{"inputs": ' + "[" * 100_000, 400, "nested too deeply"),
    "huge number": ("/models/ner", '{"inputs": ' + "9" * 9000 + "}", 400, "JSON"),
    "type": ("/models/ner", body(["a", None]), 422, "input 1: an input must be a string, not null"),
    "nested list": ("/models/classification", body([["a", "b"]]), 422, "not a list"),
    "no context": ("/models/qa", body({"question": "a"}), 422, "'context' is missing"),
    "surrogate": ("/models/ner", body("secret \ud83d"), 422, "lone surrogate"),
    "surrogate key": ("/models/ner", body("a", **{"\ud83d": 1}), 422, "unknown parameter"),
    "surrogate value": ("/models/ner", body("a", ignore_labels=["\ud83d"]), 422, "ignore_labels"),
    "parameter": ("/models/qa", body(QUESTION, top_k=0), 422, "top_k"),
    "NaN": ("/models/qa", body(QUESTION, null_threshold=float("nan")), 422, "finite"),
    "window": ("/models/qa", body(QUESTION, max_seq_len=513), 422, "at most 512"),
    "stride": ("/models/ner", body("a " * 600, stride=510), 422, "overlap"),
    "inputs": ("/models/ner", body(["a"] * 101), 413, "the limit is 100"),
    "tokens": ("/models/ner", body(["a " * 400] * 20), 413, "more than 5,000 tokens"),
    "windows": ("/models/ner", body("a " * 600, stride=509), 413, "more than 5,000 tokens"),
    "size": ("/models/ner", body("a" * 200_000), 413, "200,000 bytes"),
    "model": ("/models/<b>/x", body("a"), 404, "this server has classification"),
    "route": ("/infer", body("a"), 404, "POST /models/NAME"),
    "typed size": ("/ner", "a" * 200_001, 413, "200,000 bytes"),
    "typed nesting": ("/ner", "[" * 100_000, 400, "nested too deeply"),
    "typed surrogate": ("/ner", '{"text": "secret \\ud83d"}', 422, "lone surrogate"),
    "typed in a list": (
        "/ner",
        '{"text": "a", "ignore_labels": ["\\ud83d"]}',
        422,
        "ignore_labels",
    ),
    "typed type": ("/ner", '{"text": ["secret"]}', 422, "text"),
    "typed missing": ("/qa", '{"question": "secret"}', 422, "context"),
    "typed unknown": ("/ner", '{"text": "a", "top_k": 1}', 422, "unknown parameter 'top_k'"),
    "typed task": ("/ner", '{"text": "a", "model": "qa"}', 422, "qa is a qa model"),
    "typed model": ("/ner", '{"text": "a", "model": "x"}', 404, "no model 'x'"),
}


@pytest.mark.parametrize("case", BAD_REQUESTS)
def test_bad_requests_name_their_cause(http, case):
    path, content, status, message = BAD_REQUESTS[case]
    response = http.post(path, content=content)
    assert response.status_code == status
    assert set(response.json()) == {"error", "error_type"}
    assert message in response.json()["error"]


def test_a_chunked_body_is_limited_too(http):
    assert http.post("/models/ner", content=iter([b" " * 50_000] * 5)).status_code == 413
    assert http.post("/models/ner", content=iter([b'{"inputs"', b': "a"}'])).status_code == 200


def test_a_bad_request_never_fails_its_neighbours(http, expected):
    texts = ([TEXT] * 7 + ["broken \ud83d"]) * 8
    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda text: http.post("/models/ner", content=body(text)), texts))
    assert [reply.status_code for reply in replies] == ([200] * 7 + [422]) * 8
    assert {reply.text for reply in replies if reply.status_code == 200} == {replies[0].text}
    assert replies[0].json() == expected("ner", TEXT)
