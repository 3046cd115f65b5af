"""Opens a checkpoint for export, and checks that it can be served as it was trained."""

from dataclasses import dataclass
from typing import Any, get_args

from tokenizers import Tokenizer

from ..architectures.heads import FeaturesHead, Head, SparseHead, TextHead, TokenHead
from ..common.choices import Layers, Use
from ..common.errors import CheckpointError, InputError, Notify, quote_all
from ..common.names import RECORD_FILE
from ..common.wording import option
from ..tasks.features import FeatureSettings
from ..tasks.fill_mask import FillMaskSettings
from ..tasks.first_stage import FirstStage
from ..tasks.registry import task_type
from ..tasks.settings import TaskSettings
from ..tasks.text.window_pooling import Pooling
from ..tasks.token_exits import TokenExits, can_have_exits
from .adapter import check_head_is_named
from .config import ModelConfig, Seq2SeqConfig
from .decoding import generation_settings
from .early_exits import read_exits
from .familiarity import FAMILIARITY_FILE, Familiarity, read_familiarity
from .keys import POOLING_KEY
from .leftovers import check_is_plain_class, check_no_separate_head, check_unread_weights
from .parts import Parts, open_parts, with_config
from .saved_task import (
    PROBLEM_TYPES,
    check_takes_head,
    find_head,
    head_of_weights,
    saved_head,
    task_settings,
)
from .sentence import Modules
from .source import Source
from .splade import SPLADE_POOLING, is_splade, sparse_settings
from .stated_elsewhere import settings_by_file
from .tokenizer import find_mask
from .tokenizer_options import check_truncates_the_end, lower_case, with_split_specials
from .vector_head import VectorHead, read_vector_head
from .weights import Weights

_MEAN_POOLING = (
    "A text's embedding is the mean of its tokens' vectors, as in sentence-transformers, whereas "
    "TEI and SimCSE use the first token. For another pooling, give the parameter 'pooling'"
)


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    config: ModelConfig
    head: Head
    settings: TaskSettings
    tokenizer: Tokenizer
    weights: Weights
    layers: Layers  # the encoder layers whose output the head reads
    notes: tuple[str, ...] = ()  # what was merged, changed or left out
    modules: Modules | None = None  # the sentence-transformers modules, if any
    vector_head: VectorHead | None = None  # a classifier on the pooled features
    familiarity: Familiarity | None = None  # a classifier's check for unfamiliar texts
    first_stage: FirstStage | None = None  # answers a shrunk classifier's easy texts
    token_exits: TokenExits | None = None  # stop a shrunk model's easy tokens before its last layer

    @property
    def read_states(self) -> range:
        return self.config.states_of(self.layers)


def open_checkpoint(
    name: str,
    features: Layers | None = None,
    *,
    sigmoid: bool = False,
    use: Use | None = None,
    sparse: bool = False,
) -> Checkpoint:
    """Open a folder or a Hub id, and refuse it if it cannot be served as it was trained.

    With `features`, its head is ignored. `sigmoid` and `use` become the model's defaults. With
    `sparse`, a masked language model is served as SPLADE.
    """
    notes: list[str] = []
    parts = open_parts(name, notes.append, keep_head=not features)
    parts = _as_splade(parts) if sparse else parts
    source, config = parts.source, parts.config
    if features and parts.modules:
        notes.append(
            f"With {option('features')}, its sentence-transformers modules and prompts are left out"
        )
    vector_head = None if features else read_vector_head(parts.modules, config)
    head, settings = (
        (FeaturesHead(), None) if features else head_from_files(parts, vector_head, notes.append)
    )
    weights, tokenizer = parts.load_weights(notes.append)
    head = head or head_of_weights(weights)
    weights.check_head(head)
    check_unread_weights(source, config, weights, notes.append, serves_head=not features)
    if not features:
        check_small_files(parts, head, vector_head, notes.append)
    tokenizer = with_split_specials(source, tokenizer, writes_tokens=head.writes_tokens)

    layers = features or (config.tagger.layers if config.tagger else "last")
    if features:
        notes.append(_MEAN_POOLING)
        width = config.feature_width(features)
        settings = FeatureSettings(max_length=config.max_length, layers=features, width=width)
    if not settings:
        outputs = 0 if head.gives_vectors or head.writes_tokens else weights.output_count(head)
        settings = head_settings(parts, tokenizer, head, outputs, notes.append)
    settings = with_defaults(settings, config, sigmoid, use)
    familiarity = read_familiarity(source, settings, config.hidden_size)
    if getattr(settings, "unfamiliar_share", None) and not familiarity:
        notes.append(f"{FAMILIARITY_FILE} is missing, so no text is marked unfamiliar")
        settings = settings.model_copy(update={"unfamiliar_share": None})
    is_shrunk_classifier = config.family.layer_sizes and task_type(settings.task).has_classes
    first_stage = read_exits(FirstStage, source, notes.append) if is_shrunk_classifier else None
    exits = read_exits(TokenExits, source, notes.append) if can_have_exits(head) else None
    found = tuple(notes), parts.modules, vector_head, familiarity, first_stage, exits
    return Checkpoint(source, config, head, settings, tokenizer, weights, layers, *found)


def _as_splade(parts: Parts) -> Parts:
    if not parts.modules and parts.config.has_vocabulary_head:
        return with_config(parts, {POOLING_KEY: SPLADE_POOLING})
    if is_splade(parts.modules, parts.config):
        return parts
    raise InputError(
        f"{option('sparse', True)} is for a masked language model with no other modules, and "
        f"{parts.source.name} is not one; leave it out"
    )


def check_small_files(
    parts: Parts, head: Head, vector_head: VectorHead | None, note: Notify
) -> None:
    """Refuse a checkpoint whose own library would serve this head in another way."""
    source, config = parts.source, parts.config
    check_head_is_named(source)
    check_is_plain_class(source, config, has_modules=bool(parts.modules))
    # Other tasks read all of a long text, or truncate the side that the request names.
    if (
        head.generates
        or head.is_sparse
        or (head.gives_vectors and parts.modules and not vector_head)
    ):
        check_truncates_the_end(source)
    for file, stated in settings_by_file(source).items():
        if file != "config.json":
            note(f"{file} gives {quote_all(stated)}; nothing else in it is applied")


def head_from_files(
    parts: Parts, vector_head: VectorHead | None, note: Notify
) -> tuple[Head | None, TaskSettings | None]:
    """Return the head and its settings, as far as they are known before the weights are read."""
    head, settings = _stated_head(parts, vector_head, note)
    if head:
        _check_head_fits(parts, head)
    return head, settings


def _stated_head(
    parts: Parts, vector_head: VectorHead | None, note: Notify
) -> tuple[Head | None, TaskSettings | None]:
    source, config, modules = parts.source, parts.config, parts.modules
    has_head = isinstance(saved_head(config), TextHead | TokenHead)
    check_no_separate_head(modules.source if modules else parts.root, has_head=has_head)
    if modules and isinstance(config, Seq2SeqConfig):
        raise CheckpointError(
            f"{source.name} pools its decoder's vectors, which is not served; use "
            f"{option('features', 'last')} for the encoder's"
        )
    if modules:
        modules.check_options()
        if modules.options.do_lower_case:
            lower_case(parts.tokenizer)
        if (stated := modules.options.max_seq_length or 0) > config.max_length:
            note(f"It reads {config.max_length:,} tokens at once, and not its stated {stated:,}")
    if is_splade(modules, config):
        if modules:
            modules.check_has_no_template()
        return SparseHead(), sparse_settings(modules, _saved_length(parts))
    if modules:
        max_length = _saved_length(parts)
        if vector_head:
            settings = task_settings(config, TextHead(), len(vector_head.bias), note, max_length)
            return FeaturesHead(), settings
        if not modules.is_cross_encoder:
            modules.check_has_no_template()
            return FeaturesHead(), modules.feature_settings(max_length, config.hidden_size)
        if not config.has_pair_template:
            modules.check_has_no_prompt()
    head = find_head(config, source)
    if isinstance(config, Seq2SeqConfig):
        return head, generation_settings(source, config, note)
    return head, None


def _check_head_fits(parts: Parts, head: Head) -> None:
    source, config, family = parts.source, parts.config, parts.config.family
    check_takes_head(source, config, head.class_ending)
    last = parts.tokenizer.encode("a").ids[-1]
    reads_last = head.picks(family) and family.picked_token == "lasttoken"
    if reads_last and not family.reads_last(last, config.pad_token_id):
        raise CheckpointError(
            f"the tokenizer of {source.name} ends a text with the token {last}, and transformers "
            "would classify it by an earlier one; correct pad_token_id or eos_token_id in a copy's "
            "config.json"
        )


def _saved_length(parts: Parts) -> int:
    """Return the maximum length, in tokens, used by the library that saved the checkpoint."""
    source, config, modules = parts.source, parts.config, parts.modules
    saved: Any = modules.options.max_seq_length if modules else config.trained_length
    # Maskwell trains at the model's full length, regardless of the tokenizer files that it copies.
    if not saved and (modules or not (config.task or source.find(RECORD_FILE))):
        saved = source.read_json("tokenizer_config.json").get("model_max_length")
    is_usable = isinstance(saved, int | float) and saved > 2  # room for the special tokens
    return int(min(saved, config.max_length)) if is_usable else config.max_length


def head_settings(
    parts: Parts, tokenizer: Tokenizer, head: Head, outputs: int, note: Notify
) -> TaskSettings:
    config = parts.config
    if head.reads_mark:
        token, token_id = find_mask(parts.source, tokenizer)
        return FillMaskSettings(max_length=config.max_length, mask_token=token, mask_id=token_id)
    if head.gives_vectors:
        return _bare_encoder_settings(parts, note)
    return task_settings(config, head, outputs, note, _saved_length(parts))


def _bare_encoder_settings(parts: Parts, note: Notify) -> FeatureSettings:
    config = parts.config
    settings = FeatureSettings(max_length=_saved_length(parts), width=config.hidden_size)
    choose = f"set {POOLING_KEY} in a copy's config.json to one of {quote_all(get_args(Pooling))}"
    if not config.pooling:
        note(f"The checkpoint names no pooling. {_MEAN_POOLING}, or for every route, {choose}")
        return settings
    modes = [config.pooling] if isinstance(config.pooling, str) else config.pooling
    if unknown := [mode for mode in modes if mode not in get_args(Pooling)]:
        raise CheckpointError(
            f"{parts.source.name} pools by {quote_all(unknown)}, which is not served; {choose}"
        )
    pooling = modes[0] if len(modes) == 1 else tuple(modes)
    width = config.hidden_size * len(modes)
    return settings.model_copy(update={"pooling": pooling, "text_width": width})


def with_defaults(
    settings: TaskSettings, config: ModelConfig, sigmoid: bool = False, use: Use | None = None
) -> TaskSettings:
    task = task_type(settings.task)
    is_one_number = task.loss == "squared-error" and len(getattr(settings, "labels", ())) == 1
    if sigmoid and not is_one_number:
        raise InputError(
            f"{option('sigmoid', True)} is for a model that gives one number; leave it out"
        )
    if use and not task.head.generates:
        raise InputError(
            f"{option('use')} is for generation, and this is {settings.task}; leave it out"
        )
    # As in transformers' pipeline, a single output is a logit unless the model is a regression.
    if sigmoid or (is_one_number and config.problem_type != PROBLEM_TYPES[task.loss]):
        return settings.model_copy(update={"sigmoid": True})
    return settings.model_copy(update={"use": use}) if use else settings
