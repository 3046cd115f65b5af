"""A job's record, and whether its model goes live, without a server."""

import json
import shutil

import pytest

from maskwell.cli.jobs.comparison import Parts, conclude
from maskwell.cli.jobs.progress import JobReporter
from maskwell.runtime import load
from maskwell.runtime.errors import ConflictError
from maskwell.runtime.repository.root import Repository
from maskwell.service.jobs.promotion import promote_by_hand
from maskwell.service.jobs.store import JobStore
from maskwell.tasks.base import Example
from maskwell.tasks.ner import TaggedWords
from maskwell.tasks.text.tags import Chunk
from tests.helpers.support import ROOT, export


@pytest.fixture
def exported(checkpoints, tmp_path):
    """A running job, from the frozen record, whose classifier has been exported."""
    folder = tmp_path / ".jobs/ft-0123456789ab"
    folder.mkdir(parents=True)
    shutil.copy(ROOT / "tests/data/job-1.json", folder / "job.json")
    shutil.copy(ROOT / "tests/data/job-progress-1.json", folder / "progress.json")
    export(checkpoints / "classification", folder / "export", "tickets", precision="fp32")
    return JobStore(tmp_path).find(folder.name)


def test_records_of_format_1_open_whole(exported):
    """These files are frozen. If this fails, write a migration."""
    for name, read in [("job-1", exported.read), ("job-progress-1", exported.read_progress)]:
        stored = json.loads((ROOT / f"tests/data/{name}.json").read_text())
        assert read().model_dump(mode="json", exclude_unset=True) == stored


@pytest.mark.parametrize(
    ("live", "labels", "phrase"),
    [
        ("ner", None, "version 1 of tickets is for ner"),
        ("classification", ["x", "y", "z"], "none of the job's labels"),
        ("classification", ["BAD", "Fine", "GOOD"], "is 33.33, against 33.33"),
    ],
)
def test_the_live_version_is_compared_only_where_that_means_something(
    exported, checkpoints, tmp_path, live, labels, phrase
):
    export(checkpoints / live, tmp_path, "tickets", precision="fp32")
    if labels:
        spellings = dict(zip(("bad", "fine", "good"), labels, strict=True))
        relabel(tmp_path / "tickets/1", spellings.get)
    (tmp_path / "tickets/2").mkdir()  # broken, so version 1 serves
    verdict = judge(exported, [Example("A text.", label) for label in ("bad", "fine", "good")])
    assert (phrase in verdict.reason, verdict.promoted) == (True, "33.33" in phrase), verdict
    assert Repository(tmp_path).versions("tickets") == [1, 2, 3][: 2 + verdict.promoted]


def test_a_record_of_format_1_is_saved_as_format_2(exported):
    before = exported.describe()
    with exported.editing():
        pass
    assert json.loads((exported.folder / "job.json").read_text())["format_version"] == 2
    assert exported.describe() == before


def judge(job, dev, task="classification"):
    with job.editing() as record:
        record.status, record.task = "running", task
    conclude(job, Parts([], dev), JobReporter(job))
    assert job.read().status == "succeeded"
    return job.read().promotion


def relabel(version, change):
    manifest = json.loads((path := version / "manifest.json").read_text())
    manifest["settings"]["labels"] = list(map(change, manifest["settings"]["labels"]))
    path.write_text(json.dumps(manifest))


def answer_of(root):
    with load("tickets", root) as model:
        return model.predict(["A text."])[0][0]["label"]


def test_a_model_that_lacks_a_live_label_is_kept_though_it_scores_as_well(
    exported, checkpoints, tmp_path
):
    export(checkpoints / "classification", tmp_path, "tickets", precision="fp32")
    right = answer_of(tmp_path)
    rare = min({"bad", "fine", "good"} - {right})
    relabel(tmp_path / "tickets/1", lambda label: "fraud" if label == rare else label)
    verdict = judge(exported, [Example("A text.", right)])
    assert "is 100.00, against 100.00" in verdict.reason
    assert not verdict.promoted
    assert "lacks the labels 'fraud', which version 1 of tickets has" in verdict.reason
    assert Repository(tmp_path).versions("tickets") == [1]


def test_a_tagger_that_lacks_a_live_entity_type_is_kept(exported, checkpoints, tmp_path):
    shutil.rmtree(exported.export)
    for root in (exported.export, tmp_path):
        export(checkpoints / "ner", root, "tickets", precision="fp32")
    relabel(tmp_path / "tickets/1", lambda tag: tag.replace("LOC", "CITY"))
    dev = [Example("Curie left", TaggedWords([0, 6], [Chunk("PER", 0, 1)]))]
    verdict = judge(exported, dev, "ner")
    assert (verdict.promoted, "lacks the labels 'CITY', which" in verdict.reason) == (False, True)


def test_promoting_across_tasks_needs_consent(exported, checkpoints, tmp_path):
    export(checkpoints / "ner", tmp_path, "tickets", precision="fp32")
    with pytest.raises(ConflictError, match="change_task"):
        promote_by_hand(exported)
    assert Repository(tmp_path).versions("tickets") == [1]
    promote_by_hand(exported, change_task=True)
    assert exported.read().promotion.version == 2


def test_a_tie_at_zero_promotes_nothing(exported, checkpoints, tmp_path):
    export(checkpoints / "classification", tmp_path, "tickets", precision="fp32")
    wrong = min({"bad", "fine", "good"} - {answer_of(tmp_path)})
    verdict = judge(exported, [Example("A text.", wrong)])
    assert "is 0.00, against 0.00" in verdict.reason
    assert not verdict.promoted
    assert Repository(tmp_path).versions("tickets") == [1]
