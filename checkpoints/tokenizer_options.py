"""The options in tokenizer_config.json, which transformers puts above those in tokenizer.json."""

from typing import Any

from tokenizers import Tokenizer, normalizers, pre_tokenizers, processors

from ..tasks.errors import quote_all
from .errors import Note

# With these classes, transformers takes tokenizer.json as it is.
_GENERIC_CLASSES = ("PreTrainedTokenizerFast", "PreTrainedTokenizer", "TokenizersBackend")
_BERT_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_NOT_APPLIED = {"split_special_tokens": False, "truncation_side": "right"}


def apply_options(tokenizer: Tokenizer, options: dict[str, Any], note: Note) -> None:
    """Only what is stated: a default of transformers is a worse guess than tokenizer.json."""
    if options.get("tokenizer_class") in _GENERIC_CLASSES:
        return
    normalizer = tokenizer.normalizer
    wanted: list[tuple[str, Any, str, Any]] = []  # option, part, attribute, value
    if isinstance(normalizer, normalizers.BertNormalizer):
        stated = _BERT_OPTIONS.keys() & options.keys()
        wanted += [(name, normalizer, _BERT_OPTIONS[name], options[name]) for name in stated]
        if options and "do_lower_case" not in options and not normalizer.lowercase:
            note(
                "The tokenizer keeps case, as tokenizer.json says, though transformers would not; "
                "set do_lower_case in tokenizer_config.json to settle it"
            )
    if (space := options.get("add_prefix_space")) is not None:
        for part in _members(tokenizer.pre_tokenizer) + _members(tokenizer.post_processor):
            if isinstance(part, pre_tokenizers.ByteLevel | processors.RobertaProcessing):
                wanted.append(("add_prefix_space", part, "add_prefix_space", space))
            elif isinstance(part, pre_tokenizers.Metaspace) and (
                space == (part.prepend_scheme == "never")
            ):
                scheme = "always" if space else "never"
                wanted.append(("add_prefix_space", part, "prepend_scheme", scheme))

    changed = set()
    for name, part, attribute, value in wanted:
        if getattr(part, attribute) != value:
            setattr(part, attribute, value)
            changed.add(name)
    if changed:
        note(
            f"tokenizer.json and tokenizer_config.json differ on {quote_all(sorted(changed))}; as "
            "in transformers, the second decides"
        )


def note_unapplied(options: dict[str, Any], note: Note) -> None:
    if names := [k for k, usual in _NOT_APPLIED.items() if (options.get(k) or usual) != usual]:
        note(f"{quote_all(names)} in tokenizer_config.json is not applied")


def lower_case(tokenizer: Tokenizer) -> None:
    """As sentence-transformers does it: first, and with accents kept."""
    members = _members(tokenizer.normalizer)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *members])


def _members(part: Any) -> list[Any]:
    if isinstance(part, normalizers.Sequence | pre_tokenizers.Sequence | processors.Sequence):
        return list(part)  # type: ignore[call-overload, no-any-return]
    return [] if part is None else [part]
