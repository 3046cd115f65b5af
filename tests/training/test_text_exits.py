"""Exits at which a classifier's or a reranker's whole window stops."""

import json
import math
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from maskwell import api
from maskwell.api.shrinking import DEFAULT_DISAGREEMENT, _suits_exits
from maskwell.checkpoints.checkpoint import open_checkpoint
from maskwell.export.gate.settings import GateSettings
from maskwell.export.held_out import Rankings
from maskwell.tasks.base import Example
from maskwell.tasks.first_stage import Texts
from maskwell.tasks.readers.unlabelled import split_queries
from maskwell.tasks.registry import build_task
from maskwell.tasks.search.agreement import by_query, ranking_agreement
from maskwell.tasks.text.tokens import TextEncoder
from maskwell.tasks.token_exits import TOKEN_EXITS_FILE, TokenExits
from maskwell.training.shrinking.ledger import ExitTrial, Point
from maskwell.training.shrinking.model import Shrinkable
from maskwell.training.shrinking.text_exit_run import next_speedup
from tests.helpers import tiny
from tests.helpers.fixtures import FILLER, PEOPLE, PLACES, write_labelled
from tests.helpers.folders import edit_json
from tests.helpers.native import needs_kernels
from tests.helpers.support import Interrupting, export
from tests.training.test_token_exits import shrink

DEEPER = {"distilbert": {"n_layers": 3}, "bart": {"encoder_layers": 3}}


@needs_kernels
@pytest.mark.parametrize(
    ("task", "family"),
    [("classification", x) for x in ("distilbert", "modernbert", "deberta-v2", "bart")]
    + [("regression", x) for x in ("bert", "qwen3")],
)
def test_a_window_gets_the_logits_of_its_first_sure_exit_in_any_batch(tmp_path, task, family):
    source, chance = tmp_path / "source", np.random.default_rng(0)
    tiny.save_checkpoint(source, task, family, **DEEPER.get(family, {"num_hidden_layers": 3}))
    export(source, tmp_path, "model", precision="int8", gate=GateSettings(min_agreement=0))
    texts = [" ".join(chance.choice(FILLER + PLACES, n)) for n in chance.integers(1, 12, 60)]
    model = Shrinkable(open_checkpoint(str(source)))
    weights = chance.normal(0, 0.2, (2, len(model.checkpoint.settings.labels), 32)).astype("f")
    exits = TokenExits(np.array([1, 2]), weights, 0 * weights[..., 0], np.arange(1), np.ones(2))

    with api.load("model", tmp_path) as served:
        windows, full = served.pipeline.prepare(texts, {}).windows, served.pipeline.runner
        with torch.no_grad():
            states = model(*model.pack(windows))[0][1:3]
        means = [[x.mean(0) for x in each.split(list(map(len, windows)))] for each in states]
        early = np.array(means) @ weights.mT
        ranked = np.sort(early)
        needs = ranked[..., 0] if task == "regression" else ranked[..., -2] - ranked[..., -1]
        # Shift or scale the second exit, so that some windows stop at each.
        first, second = np.quantile(needs, 0.4, axis=1)
        for values in (exits.biases if task == "regression" else weights, early, needs):
            values[1] = (
                values[1] + first - second if task == "regression" else values[1] * first / second
            )
        exits, needs = exits._replace(threshold=first), needs - first

        runner, counts = full.with_exits(exits), []
        runner.on_exits = counts.append
        found, whole = (np.concatenate(each.run(windows)) for each in (runner, full))
        assert [runner.run([window])[0][0].tolist() for window in windows] == found.tolist()
        unusual = full.with_exits(exits._replace(max_new=np.zeros(2)))
        assert np.concatenate(unusual.run(windows)).tolist() == whole.tolist()

    stage = np.vstack([needs < 0, np.ones(len(texts))]).argmax(axis=0)
    is_clear = (np.abs(needs) > 0.05 * needs.std()).all(axis=0)  # int8 may move the others
    assert set(stage[is_clear]) == {0, 1, 2}
    wanted = np.stack([*early, whole])[stage, np.arange(len(texts))]
    np.testing.assert_allclose(found[is_clear], wanted[is_clear], atol=0.1 * early.std())
    lengths = np.array(list(map(len, windows)))
    assert counts[0] == pytest.approx(np.bincount(stage, lengths), abs=int(lengths @ ~is_clear))
    assert np.sum(counts[1:], axis=0).tolist() == counts[0]


@pytest.mark.parametrize(
    ("pruned", "exiting", "to_beat", "wanted"),
    [(99.9, 97, math.inf, 4), (98, 97.9, math.inf, 4 / 1.5), (98, 97.9, 1, None)],
)
def test_exits_replace_pruning_only_if_they_lose_less(pruned, exiting, to_beat, wanted):
    last = Point(speedup=2, asked=2, agreement=pruned, score=None, precision="int8")
    trial = ExitTrial(threshold=0, speedup=3, agreement=exiting, most_lost=3, left=[])
    assert next_speedup(last, [trial], 4, to_beat) == pytest.approx(wanted)


def test_a_ranking_loses_agreement_only_where_the_original_has_a_favourite():
    def agreement(reference, candidate):
        return ranking_agreement([range(4)], reference, candidate)[0]

    assert agreement([9, 1, 0, -1], [5, 4, 3, 2]) == pytest.approx(1)
    assert agreement([9, 1, 0, -1], [9, -1, 0, 1]) > 0.99
    assert agreement([9, 8.9, 0, -1], [8.9, 9, 0, -1]) > 0.99
    assert agreement([9, 0, 0, 0], [1, 2, 0, -1]) == pytest.approx(1 / math.log2(3), abs=0.02)
    assert agreement([0.09, 0, 0, 0], [1, 2, 0, -1]) == agreement([9, 0, 0, 0], [1, 2, 0, -1])


def test_rankings_are_compared_alike_as_logits_and_as_probabilities():
    def agreement(sigmoid, function):
        task = SimpleNamespace(choice=float, settings=SimpleNamespace(sigmoid=sigmoid))
        return Rankings(task, function(wanted), np.arange(50).reshape(10, 5)).agreement(
            function(wanted + noise)
        )

    wanted, noise = np.random.default_rng(0).normal(0, 3, (2, 50))
    assert agreement(True, lambda x: 1 / (1 + np.exp(-x))) == pytest.approx(agreement(False, list))
    assert agreement(False, list) < 97


def test_a_point_of_ndcg_uses_up_the_default_limit_on_agreement():
    task = SimpleNamespace(choice=float, settings=SimpleNamespace(sigmoid=False))
    wanted, groups = np.tile([30.0, 0, 0, 0, 0, 0], 37), np.arange(222).reshape(37, 6)
    found = np.concatenate([[1, 2], wanted[2:]])  # one favourite comes second, which costs 0.37
    lost = 100 - Rankings(task, wanted, groups).agreement(found)
    assert lost == pytest.approx(DEFAULT_DISAGREEMENT, abs=0.2)


def test_a_query_is_held_out_with_all_of_its_passages():
    def pairs(queries, passages):
        made = (
            {"text": f"q{a}", "text_pair": f"p{b}"} for b in range(passages) for a in range(queries)
        )
        return [Example(each, None) for each in made]

    learned, held = split_queries(pairs(50, 5))
    assert list(map(len, by_query([each.input for each in held]))) == [5] * 10
    assert len(learned) == 200
    assert not {x.input["text"] for x in learned} & {x.input["text"] for x in held}
    assert split_queries(pairs(500, 2)) is None
    assert split_queries([*pairs(50, 5), Example("one text", None)]) is None


@pytest.mark.parametrize(
    ("task", "labels", "queries", "wanted"),
    [
        ("classification", None, 0, True),
        ("classification", ["contradiction", "neutral", "entailment"], 0, False),
        ("multi-label", None, 0, False),
        ("multiple-choice", None, 0, False),
        ("regression", None, 0, False),
        ("regression", None, 100, True),
    ],
)
def test_only_models_whose_answers_allow_it_get_exits(tmp_path, task, labels, queries, wanted):
    tiny.save_checkpoint(tmp_path, task, **{"id2label": dict(enumerate(labels))} if labels else {})
    checkpoint = open_checkpoint(str(tmp_path))
    served = build_task(checkpoint.settings, TextEncoder(checkpoint.tokenizer))
    assert _suits_exits(checkpoint, served, queries) == wanted
    if wanted and not queries:
        assert not _suits_exits(SimpleNamespace(head=checkpoint.head, familiarity=[0]), served, 0)


def write_pairs(path, queries, seed):
    """Write five passages for each query. The relevant one names a place, and the others do not."""
    chance, rows = random.Random(seed), []
    for _ in range(queries):
        query = " ".join(chance.choices(FILLER, k=5))
        for word in [chance.choice(PLACES), *chance.choices(PEOPLE, k=4)]:
            passage = " ".join(chance.sample([word, *chance.choices(FILLER, k=6)], 7))
            rows.append({"text": query, "text_pair": passage, "label": int(word in PLACES)})
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def finetune(base, folder, task, train, **options):
    given = {"learning_rate": 3e-3, "epochs": 5, "batch_size": 16, "output": folder / "model"}
    api.finetune(task=task, model=base, train=train, **given, **options)


@needs_kernels
@pytest.mark.slow
def test_a_shrunk_reranker_rules_out_passages_and_keeps_the_best_first(base, tmp_path):
    write_pairs(train := tmp_path / "train.jsonl", 100, seed=0)
    finetune(base, tmp_path, "regression", train)
    edit_json(tmp_path / "model/config.json", maskwell_stock_model="base")  # as if tuned for search
    write_pairs(tmp_path / "texts.jsonl", 520, seed=1)
    options = {"deploy": "fast", "repository": tmp_path / "models"}
    with pytest.raises(KeyboardInterrupt):
        shrink(tmp_path, "out", 1.8, **options, progress=Interrupting(2))
    *_, pruned, result = shrink(tmp_path, "out", 1.8, **options).curve
    assert pruned.speedup < 1.72 <= result.speedup
    assert 30 < result.token_share < 85  # a fifth of the passages are relevant
    assert result.agreement > 97

    rows = write_pairs(tmp_path / "new.jsonl", 30, seed=2)
    with api.load("fast", tmp_path / "models") as model:
        assert model.pipeline.runner.exits
        for group in by_query(rows):
            ranked = model.rerank(rows[group[0]]["text"], [rows[at]["text_pair"] for at in group])
            assert ranked[0]["index"] == 0
        strange = rows[1] | {"text_pair": rows[1]["text_pair"] + " zebras vex"}
        pairs = [{"text": x["text"], "text_pair": x["text_pair"]} for x in (rows[1], strange)]
        windows = Texts.of(model.pipeline.prepare(pairs, {}).windows)
        assert model.pipeline.runner.exits.may_stop(*windows[:2]).tolist() == [True, False]

    exits = TokenExits.read(path := tmp_path / "out" / TOKEN_EXITS_FILE)
    path.write_bytes(exits._replace(threshold=99, weights=0 * exits.weights).as_bytes())
    given = {"repository": tmp_path / "models", "eval_data": train}
    notes = api.export(tmp_path / "out", name="reckless", **given).notes
    assert "kept by token exits is" in " ".join(notes)


@needs_kernels
@pytest.mark.slow
def test_a_classifier_with_no_first_stage_stops_after_early_layers(base, tmp_path):
    train = write_labelled(tmp_path / "train.jsonl", "classification", 500)
    finetune(base, tmp_path, "classification", train, unfamiliar_share=0)
    write_labelled(tmp_path / "texts.jsonl", "classification", 1300, seed=1)
    dev = write_labelled(tmp_path / "dev.jsonl", "classification", 150, seed=2)
    recipe = {"precision": "fp32", "sample_tokens": 1500, "first_stage": False}
    options = {"deploy": "fast", "repository": tmp_path / "models", "dev": dev, "recipe": recipe}
    shrunk = shrink(tmp_path, "out", 1.8, **options)
    assert shrunk.result.token_share > 30
    assert shrunk.curve[-2].speedup < 1.72 <= shrunk.result.speedup
    assert shrunk.result.score > 98

    texts = [json.loads(line)["text"] for line in dev.open()]
    alone = transformers.pipeline("text-classification", str(shrunk.output))(texts)
    with api.load("fast", tmp_path / "models") as model:
        assert model.pipeline.runner.exits
        served = [each[0] for each in model.predict(texts)]
    assert [x["label"] for x in served] == [x["label"] for x in alone]
    assert [x["score"] for x in served] == pytest.approx([x["score"] for x in alone], abs=0.1)
