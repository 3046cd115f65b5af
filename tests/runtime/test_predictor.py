import gc
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from maskwell.runtime import InputError, load
from maskwell.runtime.cpu import usable_cores
from tests.helpers.tiny import CORPUS


@pytest.fixture(scope="module")
def classifier(repository):
    with load("classification", repository) as predictor:
        yield predictor


@pytest.mark.parametrize("name", ["classification", "regression", "ner"])
def test_results_do_not_depend_on_the_batch(repository, name):
    texts = ["", *CORPUS[:40], " ".join(CORPUS)]
    with load(name, repository) as predictor:
        assert predictor.predict(texts) == [predictor.predict([text])[0] for text in texts]
        assert predictor.predict([]) == []


def test_threads_with_different_windows_get_the_serial_results(repository, monkeypatch):
    monkeypatch.setenv("MASKWELL_MAX_QUEUE_TOKENS", "200")  # so that callers must wait their turn
    item = {"question": "Who?", "context": " ".join(CORPUS[:12])}
    with load("qa", repository) as predictor, ThreadPoolExecutor(16) as pool:

        def ask(window):
            return predictor.predict([item], max_seq_len=window, top_k=3)

        assert list(pool.map(ask, [32, 128] * 24)) == [ask(32), ask(128)] * 24


@pytest.mark.parametrize(
    ("inputs", "parameters", "message"),
    [
        ("one text", {}, "takes a list"),
        (["fine", 7], {}, "input 1: an input must be a string or"),
        (["broken \ud83d"], {}, r"lone surrogate \(U\+D83D\) at offset 7"),
        ([{"text": "a", "pair": "b"}], {}, "unknown field 'pair'"),
        (["fine"], {"topk": 1}, "unknown parameter 'topk'; this model takes top_k"),
        (["fine"], {"top_k": "1"}, "top_k: Input should be a valid integer"),
    ],
)
def test_bad_input_names_its_cause(classifier, inputs, parameters, message):
    with pytest.raises(InputError, match=message):
        classifier.predict(inputs, **parameters)


def test_a_stream_reads_a_bounded_way_ahead(classifier):
    read = itertools.count()
    results = classifier.pipeline.stream((f"text {number}" for number in read), {})
    assert next(itertools.islice(results, 10_000, None)) == classifier.predict(["text 10000"])[0]
    assert next(read) < 15_000


def test_a_forgotten_predictor_ends_its_threads(repository):
    before = set(threading.enumerate())
    predictor = load("ner", repository, threads=3)
    assert len(set(threading.enumerate()) - before) == 3
    del predictor
    gc.collect()
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 16),
        ({"cpu.max": "200000 100000\n"}, 2),
        ({"cpu.max": "max 100000\n"}, 16),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.max": "6400000 100000"}, 16),
        ({"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
    ],
)
def test_cores_follow_affinity_and_quota(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    files = {f"sys/fs/cgroup/{name}": content for name, content in files.items()}
    for name, content in {"proc/self/cgroup": "0::/pod/app\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert usable_cores(tmp_path) == cores
