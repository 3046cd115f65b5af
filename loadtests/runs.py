"""Training runs as subprocesses of one core each. A finished run is kept; a stopped one resumes."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from .common import log


def maskwell(*command: object) -> str:
    arguments = [sys.executable, "-m", "maskwell.cli", *map(str, command)]
    environment = os.environ | {"MASKWELL_THREADS": "1"}
    done = subprocess.run(arguments, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return done.stdout


def run(
    command: list[object], output: Path, recipe: dict[str, Any], of_set: str = ""
) -> dict[str, Any]:
    """The run's record or, if it trains several sets, that of one."""
    if not (output / of_set / "config.json").exists():
        output.with_suffix(".yaml").write_text(json.dumps(recipe))
        maskwell(*command, f"--output={output}", f"--recipe={output.with_suffix('.yaml')}")
        log(f"Finished {output}")
    return json.loads((output / of_set / "training.json").read_text())
