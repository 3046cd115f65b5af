"""maskwell serve"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..tasks.errors import InputError, quote
from . import options
from .console import ConsoleProgress

if TYPE_CHECKING:
    from ..runtime.repository import Repository


def serve(
    models: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME=SOURCE]...", help="Exported first, if not there yet."),
    ] = None,
    host: Annotated[
        str | None, typer.Option(help="The address to bind.", show_default="127.0.0.1")
    ] = None,
    port: Annotated[int | None, typer.Option(show_default="3000")] = None,
    grpc_port: Annotated[int | None, typer.Option(help="Also serve gRPC.")] = None,
    workers: Annotated[int | None, typer.Option(help="Processes.", show_default="1")] = None,
    triton: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Run the models in this Triton.")
    ] = None,
    redis: Annotated[
        str | None, typer.Option(metavar="URL", help="Share a cache and rate limits here.")
    ] = None,
    api_key: Annotated[
        str | None, typer.Option(help="Require a bearer key. MASKWELL_API_KEY hides it from ps.")
    ] = None,
    repository: options.RepositoryPath = options.DEFAULT_REPOSITORY,
) -> None:
    """Serve the latest version of every model in the repository."""
    from ..runtime.repository import Repository, check_name
    from ..service.settings import ServerSettings
    from .launch import check_address, run_server

    settings = ServerSettings.read(
        repository=repository.absolute(),
        host=host,
        port=port,
        grpc_port=grpc_port,
        workers=workers,
        triton=triton,
        redis=redis,
        api_key=api_key,
    )
    settings = settings.model_copy(update={"host": check_address(settings.host, settings.port)})
    if settings.grpc_port:
        check_address(settings.host, settings.grpc_port, "--grpc-port")
    wanted: dict[str, str] = {}
    for argument in models or []:
        name, _, source = argument.partition("=")
        if not source:
            raise InputError(f"{quote(argument)} is not NAME=SOURCE, as in ner=dslim/bert-base-NER")
        if wanted.setdefault(check_name(name), source) != source:
            raise InputError(f"{name} is given two sources; give each model its own name")

    store = Repository(repository)
    for name, source in wanted.items():
        if _lacks(store, name, source):
            _export_apart(source, name, repository)
    if not store.names():
        raise InputError(
            f"{repository} holds no models; check --repository, or name one to export, as in: "
            "maskwell serve ner=dslim/bert-base-NER"
        )
    raise typer.Exit(run_server(settings))


def _lacks(repository: "Repository", name: str, source: str) -> bool:
    from ..checkpoints.source import canonical_name
    from ..runtime.manifest import read_manifest

    sources = [
        read_manifest(repository.find(name, version)).origin.source
        for version in repository.versions(name)
    ]
    # A folder that has been deleted since is still recorded under its full path.
    names = {canonical_name(source), str(Path(source).expanduser().resolve())}
    if names.isdisjoint(sources):
        return True
    ConsoleProgress().note(f"{name} is already exported; its latest version is of {sources[-1]}")
    return False


def _export_apart(source: str, name: str, repository: Path) -> None:
    """In a process of its own, so that the server does not keep an export's memory."""
    from .launch import run_child

    arguments = ["export", f"--name={name}", f"--repository={repository}", "--", source]
    if status := run_child(["-m", "maskwell.cli", *arguments]):
        raise typer.Exit(status)
