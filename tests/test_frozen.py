"""What each release stored still opens, and gives the answers that it gave. See `freeze.py`.

These files never change. If a test here fails, write a migration.
"""

import json
import shutil
import tarfile
from types import SimpleNamespace

import httpx
import pytest
from huggingface_hub import constants

from maskwell.runtime import load
from maskwell.runtime.repository.manifest import read_manifest
from maskwell.tasks.readers.corpus import CorpusOptions
from maskwell.tasks.readers.options import ReadOptions
from maskwell.training.finetuning.finetune import finetune
from maskwell.training.pretraining.pretrain import pretrain
from maskwell.training.pretraining.recipe import PretrainingRecipe
from maskwell.training.recipe import Recipe
from tests.freeze import STOPPED, TRAINED
from tests.helpers import stack
from tests.helpers.native import needs_kernels
from tests.helpers.support import ROOT, Quiet, export, free_port, serving, wait_until

TASKS = [*TRAINED, "fill-mask", "features"]
VERSIONS = {"fp32": 1, "int8": 2}
TOLERANCES = {"fp32": 1e-4, "int8": 0.05}  # each processor and runner rounds int8 its own way


@pytest.fixture(scope="module", params=sorted(x.name for x in ROOT.glob("tests/data/release-*")))
def release(request, tmp_path_factory):
    stored, folder = ROOT / "tests/data" / request.param, tmp_path_factory.mktemp(request.param)
    for archive in stored.glob("*.tar.xz"):
        with tarfile.open(archive) as file:
            file.extractall(folder, filter="data")
    return SimpleNamespace(
        folder=folder,
        repository=folder / "model_repository",
        hub=stack.offline_hub(folder / "hub", base=folder / "base"),
        **json.loads((stored / "answers.json").read_text()),
    )


def assert_holds(actual, stored, tolerance=0):
    """A later release may add keys, but keeps every stored one."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(actual[key], value, tolerance)
    elif isinstance(stored, list):
        for pair in zip(actual, stored, strict=True):
            assert_holds(*pair, tolerance)
    elif isinstance(stored, float):
        assert actual == pytest.approx(stored, abs=tolerance, rel=tolerance)
    else:
        assert actual == stored


def assert_answers(predict, stored, precision):
    actual = predict(stored["inputs"], **stored["parameters"])
    expected = stored[precision]
    if isinstance(expected[0], list) and "label" in expected[0][0]:  # near ties may change places
        actual, expected = (
            [sorted(row, key=lambda x: x["label"]) for row in each] for each in (actual, expected)
        )
    assert_holds(actual, expected, TOLERANCES[precision])


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    ("precision", "runner"),
    [
        ("fp32", "auto"),
        ("int8", "onnxruntime"),
        pytest.param("int8", "native", marks=needs_kernels),
    ],
)
def test_each_version_opens_whole_and_answers(release, monkeypatch, task, precision, runner):
    monkeypatch.setenv("MASKWELL_RUNNER", runner)
    folder = release.repository / task / str(VERSIONS[precision])
    stored = json.loads((folder / "manifest.json").read_text())
    assert_holds(read_manifest(folder).model_dump(mode="json"), stored)
    with load(task, release.repository, version=VERSIONS[precision]) as model:
        assert_answers(model.predict, release.models[task], precision)


@pytest.mark.parametrize("task", ["ner", "qa", "generation"])
def test_a_checkpoint_exports_as_the_next_version(release, tmp_path, task):
    shutil.copytree(release.repository / task, tmp_path / task)
    export(release.folder / "trained" / task, tmp_path, task, precision="fp32")
    with load(task, tmp_path) as model:
        assert model.version == 3
        assert_answers(model.predict, release.models[task], "fp32")


@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_run_ends_as_the_unbroken_one_did(release, monkeypatch, name):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", release.hub["HF_HUB_CACHE"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    # Where a tokenizer's two files disagree, the run goes on with the one that it began with.
    base = release.folder / "hub/models--tiny--base/snapshots" / ("0" * 40)
    (base / "tokenizer_config.json").write_text('{"do_lower_case": true}')
    data, output, progress = release.folder / "data", release.folder / "stopped" / name, Quiet()
    options = {"progress": progress, "threads": 1}
    if name == "pretraining":
        options["recipe"] = PretrainingRecipe.for_method("roberta", data / f"{name}.yaml", False)
        corpus = [data / "corpus.txt"]
        pretrain("tiny/base", corpus, output, reading=CorpusOptions(), cache=None, **options)
    else:
        options |= {"recipe": Recipe.read(data / "recipe.yaml"), "reading": ReadOptions()}
        finetune(name, "tiny/base", data / f"{name}.jsonl", None, output, **options)
    assert any(note.startswith("Resuming after step") for note in progress.notes)
    losses = json.loads((output / "training.json").read_text())["losses"]
    assert losses[-1] == pytest.approx(release.losses[name], rel=0.15, abs=0.02)


def test_the_repository_is_served_by_triton_and_its_queued_job_runs(release, tmp_path):
    redis, triton = free_port(), free_port()
    root = tmp_path / "repository"
    others = set(TASKS) - {"classification", "generation"}  # each would take Triton a process
    shutil.copytree(release.repository, root, ignore=shutil.ignore_patterns(*others))
    arguments = ["--repository", root, "--triton", f"127.0.0.1:{triton}"]
    arguments += ["--fine-tuning", "--admin-key=key", f"--redis=redis://127.0.0.1:{redis}"]
    with (
        stack.redis(redis),
        stack.triton(root, triton),
        serving(*arguments) as site,
        httpx.Client(base_url=site.url, headers={"Authorization": "Bearer key"}) as http,
    ):
        stored = release.models["classification"]
        reply = http.post("/models/classification", json={"inputs": stored["inputs"]})
        assert reply.headers["X-Model-Version"] == "2"  # 3 is rolled back
        assert_answers(lambda _: reply.json(), stored, "int8")
        stored = release.models["generation"]
        reply = http.post("/models/generation", json={"inputs": stored["inputs"]})
        assert_holds(reply.json(), stored["int8"])

        for job in release.jobs:
            assert_holds(http.get(f"/fine-tunes/{job['id']}").json(), job)
        queued = f"/fine-tunes/{release.jobs[-1]['id']}"
        with stack.worker(root, redis, release.hub):
            wait_until(lambda: http.get(queued).json()["finished_at"], "the job")
        assert http.get(queued).json()["promotion"]["promoted"]
