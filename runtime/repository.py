"""Finding models in a Triton-format repository: ROOT/NAME/VERSION/."""

import re
from dataclasses import dataclass
from pathlib import Path

from ..tasks.errors import InputError, quote
from .errors import UnknownModelError
from .layout import MANIFEST_FILE

DEFAULT_REPOSITORY = Path("model_repository")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
_VERSION = re.compile(r"[1-9][0-9]*")


def check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise InputError(
            f"{quote(name)} cannot name a model; use up to 64 letters, digits, '_', '-' and '.', "
            "starting with a letter or a digit"
        )
    return name


@dataclass(frozen=True)
class Repository:
    root: Path

    def names(self) -> list[str]:
        """Our models. Folders without a manifest may be other Triton models, and are left alone."""
        return sorted(
            folder.name
            for folder in _subfolders(self.root, _NAME)
            if any(folder.glob(f"*/{MANIFEST_FILE}")) and self.versions(folder.name)
        )

    def versions(self, name: str) -> list[int]:
        return sorted(int(f.name) for f in _subfolders(self.root / check_name(name), _VERSION))

    def find(self, name: str, version: int | None = None) -> Path:
        """The folder of a version, by default the highest."""
        versions = self.versions(name)
        if not versions:
            raise UnknownModelError(
                f"there is no model {quote(name)} in {self.root}, which holds "
                f"{', '.join(self.names()) or 'none'}; check the name and the repository, "
                f"or run: maskwell export SOURCE --name {name}"
            )
        if version is not None and version not in versions:
            raise UnknownModelError(f"{name} has no version {version}; choose from {versions}")
        return self.root / name / str(version or versions[-1])


def _subfolders(parent: Path, pattern: re.Pattern[str]) -> list[Path]:
    if not parent.is_dir():
        return []
    return [path for path in parent.iterdir() if pattern.fullmatch(path.name) and path.is_dir()]
