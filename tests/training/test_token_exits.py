"""Token exits, from the kernels to `shrink` and the server. The clock counts arithmetic here."""

import asyncio
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from prometheus_client import REGISTRY
from safetensors.numpy import load_file, save_file

from maskwell import api
from maskwell.checkpoints.checkpoint import open_checkpoint
from maskwell.export.benchmark import Benchmark
from maskwell.export.gate.settings import GateSettings
from maskwell.export.held_out import Answers
from maskwell.runtime.triton.pipelines import load_on_triton
from maskwell.tasks.first_stage import Texts
from maskwell.tasks.gate_rules import GateRules
from maskwell.tasks.text.tokens import Window
from maskwell.tasks.token_exits import TOKEN_EXITS_FILE, TokenExits
from maskwell.training.model.packing import Packed
from maskwell.training.shrinking.exit_layers import WithExits
from maskwell.training.shrinking.model import Outputs, Shrinkable
from maskwell.training.shrinking.needs import Needs
from tests.helpers import stack, tiny
from tests.helpers.fixtures import write_labelled
from tests.helpers.in_process import site_of
from tests.helpers.native import needs_kernels
from tests.helpers.support import Interrupting, export, free_port, wait_until
from tests.training.test_shrink import RECIPE, weights_share

pytestmark = needs_kernels
FILLERS = (20, 30)


@pytest.mark.parametrize("family", ["bert", "modernbert", "deberta-v2"])
def test_the_kernels_stop_the_tokens_that_training_does(tmp_path, family):
    tiny.save_checkpoint(tmp_path / "source", "ner", family, num_hidden_layers=3)
    export(
        tmp_path / "source", tmp_path, "ner", precision="int8", gate=GateSettings(min_agreement=1)
    )
    model, chance = Shrinkable(open_checkpoint(str(tmp_path / "source"))), np.random.default_rng(0)
    windows = [
        Window(chance.integers(5, 500, n), np.zeros(n, int)) for n in chance.integers(1, 40, 30)
    ]
    labels = len(model.checkpoint.settings.labels)
    weights = chance.normal(0, 0.2, (2, labels + 1, 32)).astype("f")
    exits = TokenExits(
        np.array([1, 2]), weights, weights[:, :, 0].copy(), np.arange(1), np.ones(2), 0
    )
    exits.biases[:, -1] = 0.3
    with torch.no_grad():
        wanted = WithExits(model, exits)(model.pack(windows)[0], 0)
    with api.load("ner", tmp_path) as served:
        full, counts = served.pipeline.runner, []
        runner = full.with_exits(exits)
        runner.on_exits = counts.append
        together = runner.run(windows)
        assert all((runner.run([x])[0] == y).all() for x, y in zip(windows, together, strict=True))
        unusual = full.with_exits(exits._replace(max_new=np.zeros(2)))
        assert (
            np.concatenate(unusual.run(windows)).tolist()
            == np.concatenate(full.run(windows)).tolist()
        )

    left = [len(each) for each in wanted.origins[1:]]
    assert min(counts[0]) > 10
    assert counts[0] == pytest.approx(-np.diff([*left, 0]), abs=12)  # int8 moves the nearest ones
    errors = np.abs(np.concatenate(together) - wanted.outputs.values.numpy()).max(axis=1)
    assert np.quantile(errors, 0.75) < 0.1


def test_qa_needs_its_question_and_the_tokens_near_a_likely_answer():
    ids = np.array([2, 7, 7, 3, *[7] * 45, 3])  # a question of two tokens, and a context
    batch = Packed.of([Window(ids, np.zeros(50, int))] * 2, torch.device("cpu"))
    logits = torch.full((2, 2, 50), -20.0)
    logits[:, 0, 30] = logits[:, 1, 31] = 10
    logits[1, :, 0] = 50  # the second window plainly has no answer
    early, late = Needs(12, None, 3).of(batch, Outputs(logits.flatten(0, 1), True), [6, 11])
    assert (early > 0.4).nonzero()[:, 0].tolist() == [0, 1, 2, *range(24, 38), 50, 51, 52]
    assert (late > 0.4).nonzero()[:, 0].tolist() == [0, 1, 2, 30, 31, 50, 51, 52]
    assert early[53:].max() < 1e-3


def test_the_bound_on_lost_agreement_holds_nine_times_in_ten():
    class Task:
        choice = staticmethod(bool)

    Task.gate, chance, right = GateRules(Task), np.random.default_rng(0), [True] * 200
    bounds = [Answers(Task, right).most_lost(right, chance.random(200) > 0.04) for _ in range(100)]
    assert 0.88 <= np.mean(np.array(bounds) >= 4) < 1
    assert Answers(Task, right[:20]).most_lost(right[:20], right[:20]) > 4  # so few prove nothing


def shrink(folder, name, speedup, **options):
    def family_of(path):
        return open_checkpoint(str(path or folder / "model")).config.family

    def assess(self, path, *rest):
        return measure(self, path, *rest) | {"speedup": 1 / weights_share(family_of(path))}

    def try_exits(self, path, exits):
        found = try_really(self, path, exits)
        return found | {"speedup": 1 / weights_share(family_of(path), found["left"])}

    measure, try_really = Benchmark.assess, Benchmark.try_exits
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MASKWELL_THREADS", "1")
        patch.setattr(Benchmark, "relative_time", lambda _, family: weights_share(family))
        patch.setattr(Benchmark, "assess", assess)
        patch.setattr(Benchmark, "try_exits", try_exits)
        patch.setattr("maskwell.export.benchmark._ROUNDS", 1)
        # A model this small is never as sure as a real one.
        patch.setattr("maskwell.training.shrinking.token_exit_run._TRAINING_THRESHOLD", -1.5)
        patch.setattr("maskwell.api.shrinking._GATE_TEXTS", 130)
        given = {"texts": folder / "texts.jsonl", "recipe": RECIPE, "tokens": 15_000} | options
        return api.shrink(folder / "model", speedup=speedup, output=folder / name, **given)


def trained(base, folder):
    """Train a model on texts that are mostly filler, and return its dev file."""
    rows = write_labelled(folder / "train.jsonl", "ner", 500, fillers=FILLERS)
    given = {"task": "ner", "model": base, "learning_rate": 3e-3, "epochs": 5, "batch_size": 16}
    api.finetune(**given, train=rows, output=folder / "model")
    write_labelled(folder / "texts.jsonl", "ner", 1500, seed=1, fillers=FILLERS)
    return write_labelled(folder / "dev.jsonl", "ner", 150, seed=2, fillers=FILLERS)


@pytest.fixture(scope="module")
def tagger(base, tmp_path_factory):
    """A folder with a tagger that was shrunk twofold, in a run that was stopped once."""
    folder = tmp_path_factory.mktemp("exits")
    options = {
        "dev": trained(base, folder),
        "deploy": "fast",
        "repository": folder / "models",
    }
    with pytest.raises(KeyboardInterrupt):
        shrink(folder, "out", 2, **options, progress=Interrupting(2))
    return folder, shrink(folder, "out", 2, **options)


def dev_texts(folder):
    return [" ".join(json.loads(line)["tokens"]) for line in (folder / "dev.jsonl").open()]


@pytest.mark.slow
def test_exits_and_pruning_together_reach_the_goal(tagger):
    folder, shrunk = tagger
    original, *_, pruned, result = shrunk.curve
    assert 1 < pruned.speedup < 1.92 <= result.speedup
    assert result.token_share > 30
    assert result.score > original.score - 1 > 94
    assert not (pruned.path / TOKEN_EXITS_FILE).exists()
    assert not list(shrunk.output.glob("run-state*"))
    assert "not used" not in " ".join(open_checkpoint(str(shrunk.output)).notes)
    scores = api.evaluate("fast", folder / "dev.jsonl", repository=folder / "models").scores
    assert scores["f1"] == pytest.approx(result.score, abs=1)

    texts = dev_texts(folder)[:40]
    alone = transformers.pipeline("ner", str(shrunk.output), aggregation_strategy="first")(texts)
    with api.load("fast", folder / "models") as model:
        results, exits = model.predict(texts), model.pipeline.runner.exits
        assert results == [model.predict([text])[0] for text in texts]
        checks = [check.name for check in model.manifest.fidelity.trials[-1].checks]
        unusual = "Quickly, zebras vex my jaguar by Paris."
        windows = model.pipeline.prepare([texts[0], unusual], {}).windows
    starts = [[[x["start"] for x in each] for each in run] for run in (results, alone)]
    assert np.mean([a == b for a, b in zip(*starts, strict=True)]) > 0.85
    assert "% of entities kept by token exits" in checks
    assert exits.may_stop(*Texts.of(windows)[:2]).tolist() == [True, False]


@pytest.mark.slow
def test_the_server_counts_the_tokens_at_each_exit(tagger):
    def counts():
        labels = ({"model": "fast", "version": "1", "layers": x} for x in ("1", "all"))
        return np.array(
            [REGISTRY.get_sample_value("maskwell_token_exits_total", x) for x in labels]
        )

    async def scenario():
        async with site_of(tagger[0] / "models", "fast") as site:
            before, texts = counts(), dev_texts(tagger[0])[:20]
            assert (await site.post(texts)).status_code == 200
            stopped, finished = counts() - before
            assert stopped + finished == sum(map(len, site.pipeline.prepare(texts, {}).windows))
            assert 0 < finished < 2 * stopped

    asyncio.run(scenario())


@pytest.mark.slow
def test_triton_passes_the_probes_and_then_stops_the_same_tokens(tagger):
    models, texts, port = tagger[0] / "models", dev_texts(tagger[0])[:20], free_port()
    with api.load("fast", models) as model:
        expected = model.predict(texts)
        model.pipeline.runner.exits = None
        assert model.predict(texts) != expected
    with (
        stack.triton(models, port, MASKWELL_THREADS="1"),
        load_on_triton("fast", models, version=1, url=f"127.0.0.1:{port}") as remote,
    ):
        wait_until(lambda: not remote.pipeline.problem, "the model in Triton", 120)
        assert remote.predict(texts) == expected


@pytest.mark.slow
def test_exits_that_cannot_be_trusted_are_left_out(tagger, tmp_path):
    def exported(name, **options):
        given = {"repository": tmp_path / "models", "eval_data": tagger[0] / "dev.jsonl"} | options
        notes = api.export(source, name=name, **given).notes
        assert not (tmp_path / "models" / name / "1" / TOKEN_EXITS_FILE).exists()
        return " ".join(notes)

    source = shutil.copytree(tagger[1].output, tmp_path / "source")
    assert "only the native kernels" in exported("fp32", precision="fp32")
    exits = TokenExits.read(path := source / TOKEN_EXITS_FILE)
    path.write_bytes(exits._replace(threshold=99, weights=0 * exits.weights).as_bytes())
    assert "% of entities kept by token exits is" in exported("reckless")
    tensors = load_file(source / "model.safetensors")
    tensors["classifier.bias"] += 0.01
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    assert "made for other weights" in exported("retrained")
    path.write_bytes(b"damaged")
    with pytest.raises(api.CheckpointError, match=r"cannot be read.*delete it"):
        open_checkpoint(str(source))
