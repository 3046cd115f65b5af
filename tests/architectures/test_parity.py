"""Exported graphs against transformers, the independent reference."""

import numpy as np
import onnx
import pytest
import torch

from maskwell.checkpoints.checkpoint import open_checkpoint
from maskwell.export.graphs.packed import write_graph
from maskwell.runtime import load
from maskwell.runtime.runners.onnx_runtime import OnnxRunner
from maskwell.tasks.text.tokens import Window
from tests.helpers import tiny

LONG = " ".join(tiny.CORPUS)[:6000]
TEXTS = [
    ("Fine.",),
    ("",),
    ("The tank is full.", "The tank is empty."),
    (LONG,),
    (LONG[:900], LONG[900:]),
    (LONG[:300],),
]


def windows_for(tokenizer):
    tokenizer.enable_truncation(512)
    encodings = [tokenizer.encode(*texts) for texts in TEXTS]
    assert max(map(len, encodings)) == 512
    return [Window(np.array(each.ids), np.array(each.type_ids)) for each in encodings]


def reference_logits(model, window):
    inputs = {"input_ids": torch.tensor(window.ids)[None]}
    if model.config.model_type != "distilbert":
        inputs["token_type_ids"] = torch.tensor(window.type_ids)[None]
    if type(model).__name__.endswith("MultipleChoice"):
        inputs = {name: tensor[None] for name, tensor in inputs.items()}
    with torch.no_grad():
        outputs = model(**inputs).to_tuple()
    logits = outputs[0] if len(outputs) == 1 else torch.stack(outputs, dim=-1)
    return np.atleast_2d(logits[0].numpy())


def assert_matches(model, source, folder, tolerance=1e-4):
    checkpoint = open_checkpoint(str(source))
    write_graph(checkpoint, folder / "model.onnx")
    windows = windows_for(checkpoint.tokenizer)
    actual = OnnxRunner(folder / "model.onnx", threads=2).run(windows)
    for window, logits in zip(windows, actual, strict=True):
        np.testing.assert_allclose(logits, reference_logits(model, window), atol=tolerance, rtol=0)


@pytest.mark.parametrize("family", tiny.TOKENIZERS)
@pytest.mark.parametrize("task", tiny.HEADS)
def test_fp32_logits_match_transformers(tmp_path, family, task):
    assert_matches(tiny.save_checkpoint(tmp_path, task, family), tmp_path, tmp_path)
    assert open_checkpoint(str(tmp_path)).settings.task == task


@pytest.mark.parametrize("activation", ["gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu"])
def test_other_activations(tmp_path, activation):
    assert_matches(tiny.save_checkpoint(tmp_path, "ner", hidden_act=activation), tmp_path, tmp_path)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sharded_half_precision_weights(tmp_path, dtype):
    model = tiny.save_checkpoint(tmp_path).to(dtype)
    (tmp_path / "model.safetensors").unlink()
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 1
    assert_matches(model.float(), tmp_path, tmp_path)


def test_old_names_for_layer_norm_weights(tmp_path):
    from safetensors.numpy import load_file, save_file

    model = tiny.save_checkpoint(tmp_path)
    renamed = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in load_file(tmp_path / "model.safetensors").items()
    }
    save_file(renamed, tmp_path / "model.safetensors")
    assert_matches(model, tmp_path, tmp_path)


def test_token_types_reach_the_graph(repository):
    with load("classification", repository) as predictor:
        [pair] = predictor.pipeline.task.first_windows([{"text": "Full.", "text_pair": "Empty."}])
        typed, zeroed = predictor.pipeline.runner.run([pair, Window(pair.ids, 0 * pair.type_ids)])
    assert np.abs(typed - zeroed).max() > 0.01


@pytest.mark.parametrize("task", ["classification", "ner", "qa"])
def test_int8_logits_are_identical_whatever_the_batch_and_the_threads(repository, task):
    graph = repository / task / "1/model.onnx"
    onnx.checker.check_model(graph, full_check=True)
    windows = windows_for(tiny.tokenizer("byte-level" if task == "qa" else "wordpiece"))
    alone = OnnxRunner(graph, threads=1)
    for window, logits in zip(windows * 2, OnnxRunner(graph, 2).run(windows * 2), strict=True):
        np.testing.assert_array_equal(logits, alone.run([window])[0])
