"""Keeping a model's config.pbtxt, which its user may have edited, in step with its versions."""

import re
from pathlib import Path

from .layout import OPTIONS_INPUT, PADDED_INPUTS, TRITON_CONFIG_FILE
from .storage import replace_text

NO_CONTROL_REMEDY = "start it with --model-control-mode=explicit, or restart it"
_ROLLBACK_LINE = re.compile(r"^version_policy .*  # set by a rollback\n", re.MULTILINE)


def outdates(new: str, existing: str) -> bool:
    """Whether a version that comes with the config `new` cannot run under `existing`."""

    def differ_in(word: str) -> bool:
        return (word in new) != (word in existing)

    is_for_cpu = "KIND_CPU" in new
    if differ_in(f'"{OPTIONS_INPUT}"') or f"KIND_{'GPU' if is_for_cpu else 'CPU'}" in existing:
        return True
    if '"python"' in existing:
        return False
    return differ_in('"tensorrt"') or (f'"{PADDED_INPUTS[-1]}"' in existing) == is_for_cpu


def name_live_version(model: Path, version: int | None) -> None:
    """By itself, Triton loads the highest version. None goes back to that."""
    path = model / TRITON_CONFIG_FILE
    if not path.exists():
        return
    before = path.read_text("utf-8", "surrogateescape")
    text = _ROLLBACK_LINE.sub("", before)
    if version is not None and "version_policy" not in text:
        policy = f"version_policy {{ specific {{ versions: {version} }} }}  # set by a rollback\n"
        text = text.removesuffix("\n") + "\n" + policy
    if text != before:
        replace_text(path, text)
