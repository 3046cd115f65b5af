"""maskwell models"""

import json
import sys
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from . import options
from .console import ConsoleProgress, say, show_table

models = typer.Typer(no_args_is_help=True, help="List, roll back and remove versions.")
_NOT_SCORES = ("examples", "null_threshold", "best_f1", "best_threshold")


@models.command("list")
def list_versions(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="By default, all.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="With the fidelity reports.")] = False,
    repository: options.RepositoryPath = options.DEFAULT_REPOSITORY,
) -> None:
    """Show each version's task, precision, scores and origin."""
    from ..runtime.repository import Repository
    from ..runtime.versions import describe_versions

    store = Repository(repository)
    found = {each: describe_versions(store, each) for each in ([name] if name else store.names())}
    if as_json:
        print(json.dumps([{"name": each, "versions": found[each]} for each in found]))
    elif not found:
        ConsoleProgress().note(f"{repository} holds no models")
    else:
        headings = ["Name", "Version", "State", "Task", "Precision", "Scores", "Exported", "Origin"]
        show_table(headings, [_row(each, entry) for each in found for entry in found[each]])


@models.command()
def rollback(
    name: options.Name,
    to: Annotated[
        int | None, typer.Option(metavar="VERSION", help="Any version, a rolled-back one too.")
    ] = None,
    repository: options.RepositoryPath = options.DEFAULT_REPOSITORY,
) -> None:
    """Make the version before the live one live. Nothing is deleted."""
    from ..runtime.repository import Repository
    from ..runtime.versions import roll_back

    say(f"Version {roll_back(Repository(repository), name, to)} of {name} is live")


@models.command()
def remove(
    name: Annotated[str, typer.Argument(metavar="NAME[:VERSION]")],
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask, even at a terminal.")] = False,
    repository: options.RepositoryPath = options.DEFAULT_REPOSITORY,
) -> None:
    """Delete a model with all its versions, or one version that is not live."""
    from ..runtime import versions
    from ..runtime.repository import Repository, split_version

    store, (model, version) = Repository(repository), split_version(name)
    store.find(model, version or next(iter(store.versions(model)), None))
    what = f"version {version} of {model}" if version else f"{model} with all its versions"
    if not yes and sys.stdin.isatty():
        typer.confirm(f"Delete {what}?", abort=True, err=True)
    versions.remove(store, model, version)
    say(f"Removed {what}")


def _row(name: str, entry: Mapping[str, Any]) -> list[object]:
    first = [name, entry["version"], entry["state"]]
    if "problem" in entry:
        return [*first, *"----", entry["problem"]]
    scores = (f"{k} {v:.2f}" for k, v in entry["scores"].items() if k not in _NOT_SCORES)
    origin = [entry["origin"]["exported_at"][:16].replace("T", " "), entry["origin"]["source"]]
    return [*first, entry["task"], entry["precision"], ", ".join(scores) or "-", *origin]
