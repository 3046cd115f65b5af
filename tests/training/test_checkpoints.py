"""What training takes from a checkpoint, and how it leaves one."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from maskwell.checkpoints.source import CheckpointError
from maskwell.training.finetuning.initial_model import load_model
from maskwell.training.generation.initial_model import as_seq2seq, load_seq2seq
from maskwell.training.model.pretrained import load_pretrained, open_base
from maskwell.training.pretraining.cache import cached
from tests.helpers import tiny
from tests.helpers.fixtures import write_labelled
from tests.helpers.folders import edit_json, edit_weights
from tests.helpers.support import assert_refused, run
from tests.training.test_finetune import command, train
from tests.training.test_pretrain import run_pretraining


def prefixed(prefix):
    return lambda folder: edit_weights(folder, lambda x: {prefix + k: v for k, v in x.items()})


def without(part):
    return lambda folder: edit_weights(folder, lambda x: {k: x[k] for k in x if part not in k})


def configured(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


FAULTS = {
    "compiled": (prefixed("_orig_mod."), "one named '_orig_mod.embeddings.word_embeddings"),
    "parallel": (prefixed("module."), "one named 'module.embeddings.word_embeddings"),
    "a lost norm": (without("layer.1.output.LayerNorm"), r"no weight .*layer\.1\.output\.LayerN"),
    "a layer too many": (configured(num_hidden_layers=3), r"no weight .*layer\.2\."),
    "wider": (configured(intermediate_size=128), "config.json implies"),
    "more words": (configured(vocab_size=tiny.tokenizer().get_vocab_size() + 1), "vocab_size"),
    "more types": (configured(type_vocab_size=3), "type_vocab_size"),
    "quantised": (configured(quantization_config={"load_in_8bit": True}), "quantization_config"),
}


@pytest.fixture
def folder(base, tmp_path):
    return shutil.copytree(base, tmp_path / "base")


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("method", ["classification", "generation", "bert", "mass"])
def test_no_run_starts_from_weights_that_do_not_fit(folder, tmp_path, fault, method):
    damage, message = FAULTS[fault]
    damage(folder)
    (corpus := tmp_path / "corpus.txt").write_text("\n".join(tiny.CORPUS))
    starts = {
        "classification": lambda: train(folder, tmp_path / "out", epochs=1),
        "generation": lambda: load_seq2seq(as_seq2seq(open_base(str(folder)), ())),
    }
    with pytest.raises(CheckpointError, match=message):
        starts.get(method, lambda: run_pretraining(method, corpus, tmp_path / "out", folder))()
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("damage", [prefixed("module."), without("decoder.layers.1.encoder_attn.")])
def test_no_part_of_a_bart_starts_at_random(tmp_path, damage):
    tiny.save_bart(tmp_path)
    damage(tmp_path)
    with pytest.raises(CheckpointError, match="has no weight"):
        load_seq2seq(as_seq2seq(open_base(str(tmp_path)), ()))


def test_the_command_exits_2(folder, tmp_path):
    prefixed("_orig_mod.")(folder)
    write_labelled(tmp_path / "train.jsonl", "classification", 40)
    assert_refused(run(*command(folder, tmp_path / "out")), "_orig_mod.", "save_pretrained")


def test_transformers_own_report_is_read_too(base):
    with pytest.raises(CheckpointError, match=r"lack 'bert\.encoder\.layer\.2\."):
        load_pretrained(open_base(str(base)), "ForMaskedLM", num_hidden_layers=3)


def test_what_starts_at_random_or_is_left_out_is_named_once(masked_lm, checkpoints, tmp_path):
    folder, notes = shutil.copytree(masked_lm, tmp_path / "base"), []
    edit_weights(folder, lambda x: x | {"crf.transitions": np.full((3, 3), -np.inf, np.float32)})
    base = open_base(str(folder), notes.append)
    for _ in range(2):
        load_model(base, open_base(str(checkpoints / "classification")).settings, keep_head=False)
    as_seq2seq(base, ())
    assert notes == [
        "These weights of the checkpoint are not used: 'crf'",
        "The checkpoint has none that fit, so these start at random: "
        "'bert.pooler.dense', 'classifier'",
        "The checkpoint is an encoder, so the decoder's layers start at random",
    ]


def test_a_tokenizer_is_fitted_to_the_embeddings_before_training(folder):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["Curie was"])
    tokenizer.save(str(folder / "tokenizer.json"))
    assert open_base(str(folder)).tokenizer.get_vocab() == tiny.tokenizer().get_vocab()
    tiny.tokenizer("byte-level").save(str(folder / "tokenizer.json"))
    with pytest.raises(CheckpointError, match="save the tokenizer that the model was trained with"):
        open_base(str(folder))


def test_decoding_options_do_not_stop_a_run_that_replaces_them(tmp_path):
    model = tiny.save_bart(tmp_path, {"repetition_penalty": 1.3})
    loaded = load_seq2seq(as_seq2seq(open_base(str(tmp_path)), ())).pretrained
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())
    assert loaded.lm_head.weight is loaded.model.shared.weight


@pytest.fixture
def disk(monkeypatch):
    """In order, the inode of each thing that is flushed and the target of each rename."""
    events = []
    for name in ("rename", "replace"):
        move = getattr(os, name)
        monkeypatch.setattr(os, name, lambda a, b, move=move: events.append(Path(b)) or move(a, b))
    monkeypatch.setattr(os, "fsync", lambda descriptor: events.append(os.fstat(descriptor).st_ino))
    return events


def assert_flushed_around(events, renamed, before):
    at = events.index(renamed)
    assert {path.stat().st_ino for path in before} <= set(events[:at])
    assert renamed.parent.stat().st_ino in events[at:]


def test_a_model_is_on_the_disk_before_it_looks_complete(base, tmp_path, disk):
    train(base, output := tmp_path / "out", epochs=1)
    assert_flushed_around(disk, output / "config.json", [output, *output.iterdir()])


def test_a_cache_entry_is_on_the_disk_before_it_has_its_name(tmp_path, disk):
    entry = cached(tmp_path, "corpus", [], lambda draft: (draft / "ids").write_text("1 2 3"))
    assert_flushed_around(disk, entry, [entry, entry / "ids"])
