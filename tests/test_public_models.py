"""Real checkpoints from the Hub. They are downloaded once, about 2.5 GB in all."""

from functools import partial

import pytest
import torch
import transformers

from maskwell.checkpoints.checkpoint import open_checkpoint
from maskwell.checkpoints.source import CheckpointError
from maskwell.runtime import load
from maskwell.tasks.text.tokens import TextEncoder
from maskwell.training.model.packing import Packed
from maskwell.training.model.pretrained import load_encoder, open_base
from tests.helpers.back_ends import (
    assert_close,
    assert_matches,
    on_onnx,
    on_padded_onnx,
    reference_logits,
)
from tests.helpers.support import export, skip_outside_ci
from tests.helpers.tiny import CORPUS

SENTIMENT = "distilbert-base-uncased-finetuned-sst-2-english"
NER = "dslim/bert-base-NER"
QA = "deepset/roberta-base-squad2"

pytestmark = pytest.mark.hub


def download(source):
    try:
        return open_checkpoint(source)
    except CheckpointError as error:
        if "could not be downloaded" in str(error):
            skip_outside_ci(f"the Hub cannot be reached: {error}")
        raise


@pytest.mark.parametrize(
    ("source", "head"),
    [
        (SENTIMENT, "SequenceClassification"),
        (NER, "TokenClassification"),
        (QA, "QuestionAnswering"),
    ],
)
def test_token_ids_and_fp32_logits_match_transformers(tmp_path, source, head):
    checkpoint = download(source)
    folder = checkpoint.source.folder
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    for text in [*filter(None, CORPUS), " Café  東京 😀\n"]:
        assert checkpoint.tokenizer.encode(text, text).ids == reference(text, text)["input_ids"]
    model = getattr(transformers, f"AutoModelFor{head}").from_pretrained(folder)
    assert_matches(model, source, tmp_path, tolerance=1e-3)


@pytest.mark.parametrize(
    "source", ["answerdotai/ModernBERT-base", "sentence-transformers/all-mpnet-base-v2"]
)
@torch.no_grad()
def test_vectors_match_on_both_sides_of_the_window_and_the_buckets(tmp_path, source):
    folder, checkpoint = download(source).source.folder, open_checkpoint(source, "last")
    text, encoder = " ".join(CORPUS[:30]), TextEncoder(checkpoint.tokenizer)
    ids = encoder.encode(text).ids
    assert ids == transformers.AutoTokenizer.from_pretrained(folder)(text)["input_ids"][1:-1]
    windows = [encoder.single.fill(ids[: length - 2]) for length in (8, 65, 66, 200)]
    model = transformers.AutoModel.from_pretrained(folder)
    expected = [reference_logits(model, window) for window in windows]
    states = load_encoder(open_base(source)).eval().states(Packed.of(windows, "cpu"))[-1]
    # In ModernBERT's largest channels, transformers' own fp32 is 2e-3 from its fp64.
    is_close = partial(assert_close, tolerance=1e-3, relative=1e-3)
    is_close(states.split(list(map(len, windows))), expected)
    is_close(on_onnx(checkpoint, tmp_path, windows), expected)
    is_close(on_padded_onnx(checkpoint, tmp_path, windows[:3]), expected[:3])


def test_the_default_export_is_int8_and_finds_real_entities(tmp_path):
    download(NER)
    assert export(NER, tmp_path).precision == "int8"
    text = "😀 It rained. " * 200 + "Then J. K. Rowling flew from St. Louis to Paris."
    with load("model", tmp_path) as predictor:
        [found] = predictor.predict([text])
    assert [
        (entity["entity_group"], text[entity["start"] : entity["end"]]) for entity in found
    ] == [
        ("PER", "J. K. Rowling"),
        ("LOC", "St. Louis"),
        ("LOC", "Paris"),
    ]


def test_a_question_is_answered_or_declined_across_many_windows(tmp_path):
    download(QA)
    export(QA, tmp_path, precision="fp32")
    filler = ["Nothing of note happened on the farm that week, and the weather stayed mild."] * 30
    context = "\n".join([*filler, "The gate closes at dusk.", *filler])
    questions = ["When does the gate close?", "What colour is the gate?"]
    with load("model", tmp_path) as predictor:
        when, colour = predictor.predict([{"question": q, "context": context} for q in questions])
    assert "dusk" in when["answer"] == context[when["start"] : when["end"]]
    assert colour["no_answer"]
