"""Finding models in a Triton-format repository: ROOT/NAME/VERSION/."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from ..tasks.errors import InputError, explain, quote
from .errors import ModelError, UnknownModelError
from .layout import HISTORY_FILE, MANIFEST_FILE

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


def split_version(text: str) -> tuple[str, int | None]:
    """NAME or NAME:VERSION."""
    name, colon, version = text.partition(":")
    if colon and not (_VERSION.fullmatch(version) and len(version) < 19):
        raise UnknownModelError(f"{quote(text)} names no version; write NAME:NUMBER, as in ner:2")
    return name, int(version) if colon else None


class History(BaseModel):
    """versions.json. This is a stored format."""

    format_version: Literal[1] = 1
    rolled_back: list[int] = []
    highest: int = 0  # so that a removed version's number is never given out again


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

    def history(self, name: str) -> History:
        path = self.root / check_name(name) / HISTORY_FILE
        try:
            return History.model_validate_json(path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return History()
        except ValidationError as error:
            raise ModelError(
                f"{path} cannot be read ({explain(error)}); upgrade Maskwell if a later release "
                "wrote it, or delete it, which makes the highest version live"
            ) from None

    def standing(self, name: str) -> list[int]:
        """The live version, and then those to fall back on."""
        newest_first, rolled_back = self.versions(name)[::-1], self.history(name).rolled_back
        return [each for each in newest_first if each not in rolled_back] or newest_first

    def find(self, name: str, version: int | None = None) -> Path:
        """The folder of a version, by default the live one."""
        versions = self.versions(name)
        if not versions:
            raise UnknownModelError(
                f"there is no model {quote(name)} in {self.root}, which holds "
                f"{', '.join(self.names()) or 'none'}; check the name and the repository, "
                f"or run: maskwell export SOURCE --name {name}"
            )
        if version is not None and version not in versions:
            raise UnknownModelError(f"{name} has no version {version}; choose from {versions}")
        return self.root / name / str(version or self.standing(name)[0])


def _subfolders(parent: Path, pattern: re.Pattern[str]) -> list[Path]:
    if not parent.is_dir():
        return []
    return [path for path in parent.iterdir() if pattern.fullmatch(path.name) and path.is_dir()]
