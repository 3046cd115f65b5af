"""A checkpoint's tokenizer: tokenizer.json as saved, or built from older vocabulary files."""

from typing import Any

from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from .families import Family
from .source import CheckpointError, Source

_ROLES = ("cls_token", "sep_token", "unk_token", "pad_token", "mask_token")
_USUAL_SPECIALS: dict[str, tuple[str | dict[str, Any], ...]] = {
    "wordpiece": ("[CLS]", "[SEP]", "[UNK]", "[PAD]", "[MASK]"),
    "byte-level": ("<s>", "</s>", "<unk>", "<pad>", {"content": "<mask>", "lstrip": True}),
}
_VOCABULARY_FILES = {"wordpiece": ("vocab.txt",), "byte-level": ("vocab.json", "merges.txt")}
# Any other class splits text in Python code of its own, which a vocabulary does not describe.
_PLAIN_CLASSES = ("BertTokenizer", "DistilBertTokenizer", "RobertaTokenizer", "BartTokenizer")


def load_tokenizer(source: Source, family: Family) -> Tokenizer:
    saved = source.folder / "tokenizer.json"
    options = _options(source)
    files = _VOCABULARY_FILES.get(family.tokenizer)
    if not saved.is_file() and not (
        files
        and all((source.folder / name).is_file() for name in files)
        and (options.get("tokenizer_class") or "BertTokenizer").startswith(_PLAIN_CLASSES)
    ):
        raise CheckpointError(
            f"{source.name} has no tokenizer.json, and no plain WordPiece or BPE vocabulary to "
            "build one from; write one beside the weights with transformers: "
            "AutoTokenizer.from_pretrained(BASE_MODEL).save_pretrained(FOLDER)"
        )
    try:
        tokenizer = Tokenizer.from_file(str(saved)) if saved.is_file() else None
        tokenizer = tokenizer or _from_vocabulary(source, family, options)
        marks = tokenizer.encode("a", "a").special_tokens_mask
    except Exception as error:  # tokenizers raises nothing more specific
        raise source.damaged("the tokenizer", error) from None
    if not marks[0] or not any(marks[1:-1]):
        raise source.damaged("the tokenizer", "it adds no start and separator tokens")
    return tokenizer


def find_mask(source: Source, tokenizer: Tokenizer) -> tuple[str, int]:
    """The mask token and its id."""
    named = _options(source).get("mask_token")
    for description in [named] if named else ["[MASK]", "<mask>"]:
        text = _added_token(description, special=True).content
        if (ids := tokenizer.encode(text, add_special_tokens=False).ids)[-1:] == [
            tokenizer.token_to_id(text)
        ]:
            return text, ids[-1]
    raise CheckpointError(
        f"the tokenizer of {source.name} has no mask token; name it as mask_token in "
        "tokenizer_config.json, and add it to the tokenizer's special tokens"
    )


def _options(source: Source) -> dict[str, Any]:
    return source.read_json("special_tokens_map.json") | source.read_json("tokenizer_config.json")


def _from_vocabulary(source: Source, family: Family, options: dict[str, Any]) -> Tokenizer:
    specials = {
        role: _added_token(options.get(role) or usual, special=True)
        for role, usual in zip(_ROLES, _USUAL_SPECIALS[family.tokenizer], strict=True)
    }
    cls, sep, unknown = (specials[role].content for role in _ROLES[:3])
    paths = [str(source.folder / name) for name in _VOCABULARY_FILES[family.tokenizer]]

    def with_id(token: str) -> tuple[str, int]:
        if (token_id := tokenizer.token_to_id(token)) is None:
            raise ValueError(f"{token!r} is not in the vocabulary")
        return token, token_id

    if family.tokenizer == "wordpiece":
        tokenizer = Tokenizer(models.WordPiece.from_file(paths[0], unk_token=unknown))
        tokenizer.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=options.get("tokenize_chinese_chars", True),
            strip_accents=options.get("strip_accents"),
            lowercase=options.get("do_lower_case", True),
        )
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.post_processor = processors.BertProcessing(with_id(sep), with_id(cls))
        tokenizer.decoder = decoders.WordPiece()
    else:
        prefix_space = bool(options.get("add_prefix_space"))
        tokenizer = Tokenizer(models.BPE.from_file(paths[0], paths[1]))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
        tokenizer.post_processor = processors.RobertaProcessing(
            with_id(sep), with_id(cls), add_prefix_space=prefix_space
        )
        tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(
        [token for token in specials.values() if tokenizer.token_to_id(token.content) is not None]
    )

    added = {int(i): text for text, i in source.read_json("added_tokens.json").items()}
    added |= {int(i): token for i, token in options.get("added_tokens_decoder", {}).items()}
    for token_id, description in sorted(added.items()):
        token = _added_token(description, special=False)
        tokenizer.add_tokens([token])
        if tokenizer.token_to_id(token.content) != token_id:
            raise ValueError(f"the added token {token.content!r} does not get its id {token_id}")
    return tokenizer


def _added_token(description: str | dict[str, Any], *, special: bool) -> AddedToken:
    fields: dict[str, Any] = (
        {"content": description} if isinstance(description, str) else description
    )
    special = fields.get("special", special)
    return AddedToken(
        fields["content"],
        single_word=fields.get("single_word", False),
        lstrip=fields.get("lstrip", False),
        rstrip=fields.get("rstrip", False),
        normalized=fields.get("normalized", not special),
        special=special,
    )
