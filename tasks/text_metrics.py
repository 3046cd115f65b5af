"""BLEU and ROUGE. The libraries are slow to import, so they wait."""

from collections.abc import Sequence
from itertools import zip_longest
from statistics import fmean

from .base import Scores

_ROUGES = ["rouge1", "rouge2", "rougeL"]


def text_scores(references: Sequence[Sequence[str]], texts: Sequence[str]) -> Scores:
    """Corpus BLEU with case; and ROUGE's F1, with stemming, against each text's best reference."""
    from rouge_score import rouge_scorer, tokenizers
    from sacrebleu import BLEU

    bleu = BLEU(force=True).corpus_score(texts, list(zip_longest(*references)))
    stemming = tokenizers.DefaultTokenizer(use_stemmer=True)  # given, or the scorer logs a line
    scorer = rouge_scorer.RougeScorer(_ROUGES, tokenizer=stemming)
    rouges = [scorer.score_multi(*pair) for pair in zip(references, texts, strict=True)]
    means = {name: 100 * fmean(each[name].fmeasure for each in rouges) for name in _ROUGES}
    return {"bleu": bleu.score, **means}
