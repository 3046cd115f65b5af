"""What copying each source, or its first sentence, scores on a generation model's data."""

from sentencex import segment

from maskwell.runtime import load

from .common import argument_parser, print_table, sample_examples


def main() -> None:
    arguments = argument_parser(__doc__).parse_args()
    predictor = load(arguments.name, arguments.repository)
    examples = sample_examples(predictor, arguments.data, None)
    baselines = {
        "The source": [example.input for example in examples],
        "Its first sentence": [segment("en", example.input.strip())[0] for example in examples],
    }
    scores = {
        name: predictor.pipeline.task.score(examples, [{"generated_text": text} for text in texts])
        for name, texts in baselines.items()
    }
    print_table(
        ["Output", *scores["The source"]],
        ([name, *(f"{value:.2f}" for value in own.values())] for name, own in scores.items()),
    )


if __name__ == "__main__":
    main()
