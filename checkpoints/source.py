"""Finding a SOURCE: a folder, or a Hub id whose files are downloaded."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..tasks.errors import MaskwellError, quote

_DESCRIPTIONS = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "modules.json",
    "1_Pooling/config.json",
]
_WEIGHTS = ["model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors"]


class CheckpointError(MaskwellError):
    """A checkpoint that cannot be found or used."""


@dataclass(frozen=True)
class Source:
    name: str  # the Hub id, or the folder's absolute path
    folder: Path
    revision: str | None  # the Hub commit; None for a folder

    def read_json(self, file_name: str) -> dict[str, Any]:
        """The object in one of the checkpoint's files; empty if there is no such file."""
        path = self.folder / file_name
        if not path.is_file():
            return {}
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise self.damaged(file_name, error) from None
        if not isinstance(content, dict):
            raise self.damaged(file_name, "it is not a JSON object")
        return content

    def fetch_weights(self) -> None:
        """Weights come last, so that an unusable model is refused before the long download."""
        if self.revision is not None:
            _download(self.name, _WEIGHTS, self.revision)

    def damaged(self, file_name: str, cause: object) -> CheckpointError:
        return CheckpointError(
            f"{file_name} of {self.name} cannot be read ({cause}); save or download it again"
        )


def canonical_name(source: str) -> str:
    path = Path(source).expanduser()
    return str(path.resolve()) if path.is_dir() else source


def find_source(source: str) -> Source:
    path = Path(source).expanduser()
    if source and path.is_dir():
        return Source(canonical_name(source), path, None)
    if path.is_file():
        raise CheckpointError(f"{quote(source)} is a file; give the folder that holds config.json")
    folder = _download(source, _DESCRIPTIONS, None)
    return Source(source, folder, folder.name)


def _download(repo_id: str, files: list[str], revision: str | None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError

    try:
        return Path(snapshot_download(repo_id, revision=revision, allow_patterns=files))
    except HFValidationError:
        raise CheckpointError(
            f"{quote(repo_id)} is neither a folder nor a Hub id; check the path"
        ) from None
    except Exception as error:  # the Hub's errors and its HTTP library's share no base class
        cause = str(error).strip().partition("\n")[0]
        raise CheckpointError(
            f"{quote(repo_id)} is not a folder and could not be downloaded from the Hub ({cause}); "
            "check the name and the network, and set HF_TOKEN for a private model"
        ) from None
