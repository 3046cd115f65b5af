"""How a sentence-transformers checkpoint makes one vector of a text."""

import json
from typing import Any

from ..tasks.errors import quote_all
from .source import CheckpointError, Source

_MODES = {"mean": "mean", "mean_tokens": "mean", "cls": "cls", "cls_token": "cls"}


def saved_pooling(source: Source) -> dict[str, Any]:
    """The fields of `FeatureSettings` that it sets; none for any other checkpoint."""
    path = source.folder / "modules.json"
    if not path.is_file():
        return {}
    try:
        steps = [module["type"].rpartition(".")[2] for module in json.loads(path.read_bytes())]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise source.damaged(path.name, error) from None
    pooling = source.read_json("1_Pooling/config.json")
    modes = [
        str(value) if key == "pooling_mode" else key.removeprefix("pooling_mode_")
        for key, value in pooling.items()
        if key.startswith("pooling_mode") and value
    ]
    is_plain = set(steps) <= {"Transformer", "Pooling", "Normalize"}
    if not is_plain or len(modes) != 1 or modes[0] not in _MODES:
        raise CheckpointError(
            f"{source.name} makes its vectors with {quote_all(steps + modes)}, and only mean or "
            "first-token pooling is served; use --features last for the encoder's own vectors"
        )
    return {"pooling": _MODES[modes[0]], "normalize": "Normalize" in steps}
