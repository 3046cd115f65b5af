"""maskwell models"""

import json
import sys
from collections.abc import Iterator, Mapping
from functools import partial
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
    """Show each version's state, task, precision, scores and origin, and what is broken."""
    from ..runtime.health import Health
    from ..runtime.repository.listing import describe_model
    from ..runtime.repository.root import Repository

    store, found = Repository(repository), []
    store.check_exists()
    for each in [name] if name else store.names():
        try:
            found.append(describe_model(Health(store, each)))
        except OSError as error:
            found.append({"name": each, "versions": [], "problem": f"{error}; restore the folder"})
    if as_json:
        print(json.dumps(found))
    elif not found:
        ConsoleProgress().note(f"{repository} holds no models")
    else:
        headings = ["Name", "Version", "State", "Task", "Precision", "Scores", "Exported", "Origin"]
        show_table(headings, [row for model in found for row in _rows(model)])


@models.command()
def rollback(
    name: options.Name,
    to: Annotated[
        int | None, typer.Option(metavar="VERSION", help="Any version, a rolled-back one too.")
    ] = None,
    expected: Annotated[
        int | None, typer.Option(metavar="VERSION", help="Change nothing unless this one is live.")
    ] = None,
    change_task: Annotated[
        bool, typer.Option("--change-task", help="Let --to name a version for another task.")
    ] = False,
    repository: options.RepositoryPath = options.DEFAULT_REPOSITORY,
) -> None:
    """Make the version before the live one live, once it has loaded. Nothing is deleted."""
    from ..runtime.errors import ConflictError
    from ..runtime.health import Health
    from ..runtime.repository.root import Repository
    from ..runtime.repository.versions import TaskChangeError, roll_back

    store = Repository(repository)
    health = Health(store, name)
    go_back = partial(roll_back, store, name, to, expected=expected, health=health)
    try:
        version = go_back(change_task=change_task)
    except TaskChangeError as error:
        if sys.stdin.isatty():
            typer.confirm(f"{error.cause}. Go ahead?", abort=True, err=True)
        elif expected is not None:
            raise ConflictError(f"{error.cause}; to go ahead, add --change-task") from None
        else:  # a script that knows neither option keeps its released behaviour
            ConsoleProgress().note(f"Warning: {error.cause}")
        version = go_back(change_task=True)
    for problem in health.problems:
        ConsoleProgress().note(f"Passed over: {problem}")
    say(f"Version {version} of {name} is live")


@models.command()
def remove(
    name: Annotated[str, typer.Argument(metavar="NAME[:VERSION]")],
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask, even at a terminal.")] = False,
    repository: options.RepositoryPath = options.DEFAULT_REPOSITORY,
) -> None:
    """Delete a model with all its versions, or one that is neither live nor the last to work."""
    from ..runtime.repository import versions
    from ..runtime.repository.root import Repository, split_version

    store, (model, version) = Repository(repository), split_version(name)
    store.find(model, version or next(iter(store.versions(model)), None))
    what = f"version {version} of {model}" if version else f"{model} with all its versions"
    if not yes and sys.stdin.isatty():
        typer.confirm(f"Delete {what}?", abort=True, err=True)
    versions.remove(store, model, version)
    say(f"Removed {what}")


def _rows(model: Mapping[str, Any]) -> Iterator[list[object]]:
    if "problem" in model:
        yield [model["name"], "-", "broken", *"----", model["problem"]]
    for entry in model["versions"]:
        first = [model["name"], entry["version"], entry["state"]]
        if "problem" in entry:
            yield [*first, *"----", entry["problem"]]
            continue
        scores = (f"{k} {v:.2f}" for k, v in entry["scores"].items() if k not in _NOT_SCORES)
        origin = [entry["origin"]["exported_at"][:16].replace("T", " "), entry["origin"]["source"]]
        yield [*first, entry["task"], entry["precision"], ", ".join(scores) or "-", *origin]
