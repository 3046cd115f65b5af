"""A BART export against transformers' generate and CTranslate2, with ROUGE beside speed.

Every route decodes with the checkpoint's own settings. "Same tokens" counts the texts that equal
the first route's, which is transformers' if it runs. Ratios are of the last, our default layout.
"""

import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers

from maskwell.runtime import Predictor, load
from maskwell.runtime.cpu import usable_cores

from .common import argument_parser, describe_machine, log, print_table, sample_examples

Route = Callable[[list[str]], list[list[int]]]


def ours(predictor: Predictor, beams: int, texts: list[str]) -> list[list[int]]:
    request = predictor.pipeline.prepare(texts, {"num_beams": beams})
    return [ids.tolist() for ids in predictor.pipeline.run(request)]


def in_transformers(
    model: Any, tokenizer: Any, beams: int, size: int, texts: list[str]
) -> list[list[int]]:
    """Sorted by length, to spare it padding."""
    order, outputs = sorted(texts, key=len), {}
    for start in range(0, len(order), size):
        group = order[start : start + size]
        batch = tokenizer(group, padding=True, truncation=True, return_tensors="pt")
        for text, ids in zip(group, model.generate(**batch, num_beams=beams).tolist(), strict=True):
            outputs[text] = ids[1 : ids.index(tokenizer.eos_token_id, 1) + 1]
    return [outputs[text] for text in texts]


def in_ctranslate2(
    translator: Any, tokenizer: Any, options: dict[str, Any], texts: list[str]
) -> list[list[int]]:
    sources = [tokenizer.convert_ids_to_tokens(tokenizer.encode(t, truncation=True)) for t in texts]
    results = translator.translate_batch(sources, return_end_token=True, **options)
    return [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]


def build_routes(
    predictor: Predictor, one_stream: Predictor, beams: int, count: int, only: str, folder: Path
) -> dict[str, Route]:
    source, cores = predictor.manifest.origin.source, usable_cores()
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.model_max_length = predictor.manifest.settings.max_length
    routes: dict[str, Route] = {}
    if only != "ctranslate2":
        torch.set_num_threads(cores)
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(source, dtype=torch.float32)
        size = min(count, 8)
        name = f"transformers fp32, sorted, batches of {size}"
        routes[name] = partial(in_transformers, model, tokenizer, beams, size)
    if only != "transformers":
        import ctranslate2

        converter = ctranslate2.converters.TransformersConverter(source)
        converted = converter.convert(str(folder / "ctranslate2"), quantization="int8")
        defaults = predictor.manifest.settings.defaults
        for streams in dict.fromkeys([cores, 1]):
            translator = ctranslate2.Translator(
                converted,
                compute_type="int8",
                inter_threads=streams,
                intra_threads=cores // streams,
            )
            options = {
                "beam_size": beams,
                "length_penalty": defaults.length_penalty,
                "no_repeat_ngram_size": defaults.no_repeat_ngram_size,
                "min_decoding_length": defaults.min_new_tokens,
                "max_decoding_length": defaults.max_new_tokens,
                "max_batch_size": -(-count // streams),
            }
            name = f"CTranslate2 int8, {streams} x {cores // streams} threads"
            routes[name] = partial(in_ctranslate2, translator, tokenizer, options)
    for layout, own in [(f"1 x {cores}", one_stream), (f"{cores} x 1", predictor)]:
        routes[f"Maskwell {own.manifest.precision}, {layout} threads"] = partial(ours, own, beams)
    return routes


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--examples", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--beams", type=int, help="by default, the checkpoint's")
    parser.add_argument("--only", choices=["transformers", "ctranslate2"])
    arguments = parser.parse_args()

    predictor = load(arguments.name, arguments.repository)
    os.environ["MASKWELL_STREAMS"] = "1"
    one_stream = load(arguments.name, arguments.repository)
    task = predictor.pipeline.task
    beams = arguments.beams or task.settings.defaults.num_beams
    examples = sample_examples(predictor, arguments.data, arguments.examples)
    texts = [example.input for example in examples]
    with tempfile.TemporaryDirectory() as folder:
        routes = build_routes(
            predictor, one_stream, beams, len(texts), arguments.only, Path(folder)
        )
        rates: dict[str, list[float]] = {name: [] for name in routes}
        outputs = {}
        for round_number in range(1, arguments.rounds + 1):
            for name, run in routes.items():
                started = time.perf_counter()
                outputs[name] = run(texts)
                rates[name].append(sum(map(len, outputs[name])) / (time.perf_counter() - started))
                log(f"round {round_number}: {name}: {rates[name][-1]:.1f} tokens/s")

    first, *_, own = routes
    rows = []
    for name, rate in rates.items():
        scores = task.score(examples, [{"generated_text": task.text_of(x)} for x in outputs[name]])
        same = sum(a == b for a, b in zip(outputs[name], outputs[first], strict=True))
        rows.append(
            [
                name,
                f"{median(rate):.1f} ({min(rate):.1f} to {max(rate):.1f})",
                f"{median(rates[own]) / median(rate):.2f}x",
                ", ".join(f"{scores[key]:.1f}" for key in ("rouge1", "rouge2", "rougeL")),
                f"{same} of {len(texts)}",
            ]
        )
    print(f"{arguments.name}, {beams} beams, {arguments.rounds} rounds, {describe_machine()}")
    print_table(
        ["Route", "Tokens/s", "Maskwell's speed over it", "ROUGE 1, 2, L", "Same tokens"], rows
    )


if __name__ == "__main__":
    main()
