"""maskwell serve"""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..tasks.errors import InputError, quote
from . import options
from .console import ConsoleProgress

if TYPE_CHECKING:
    from ..runtime.repository.root import Repository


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
    tls_cert: Annotated[
        Path | None, typer.Option(metavar="FILE", help="In PEM. HTTP and gRPC then take only TLS.")
    ] = None,
    tls_key: Annotated[Path | None, typer.Option(metavar="FILE", help="Its private key.")] = None,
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
    admin_key: Annotated[
        str | None, typer.Option(help="Opens the routes of versions and jobs. MASKWELL_ADMIN_KEY.")
    ] = None,
    fine_tuning: Annotated[
        bool, typer.Option("--fine-tuning", help="Take jobs, for `maskwell worker` to run.")
    ] = False,
    repository: options.RepositoryPath = options.DEFAULT_REPOSITORY,
) -> None:
    """Serve the live version of every model, and follow the repository as it changes."""
    from ..runtime.repository.root import Repository, check_name
    from ..service.settings import ServerSettings
    from .launch import check_address, run_server

    settings = ServerSettings.read(
        repository=repository.absolute(),
        host=host,
        port=port,
        grpc_port=grpc_port,
        tls_cert=tls_cert,
        tls_key=tls_key,
        workers=workers,
        triton=triton,
        redis=redis,
        api_key=api_key,
        admin_key=admin_key,
        fine_tuning=fine_tuning or None,
    )
    store = Repository(repository)
    if repository.exists() or not (models or settings.fine_tuning):  # else an export makes it
        store.check_exists()
    found: dict[str, object] = {"host": check_address(settings.host, settings.port)}
    if settings.tls_cert and settings.tls_key:  # the server runs in another folder
        found |= {"tls_cert": settings.tls_cert.absolute(), "tls_key": settings.tls_key.absolute()}
    settings = settings.model_copy(update=found)
    if settings.grpc_port:
        check_address(settings.host, settings.grpc_port, "--grpc-port")
    if settings.fine_tuning:
        from .worker import reach_queue

        reach_queue(str(settings.redis), repository)
    wanted: dict[str, str] = {}
    for argument in models or []:
        name, _, source = argument.partition("=")
        if not source:
            raise InputError(f"{quote(argument)} is not NAME=SOURCE, as in ner=dslim/bert-base-NER")
        if wanted.setdefault(check_name(name), source) != source:
            raise InputError(f"{name} is given two sources; give each model its own name")

    for name, source in wanted.items():
        if _lacks(store, name, source):
            _export_apart(source, name, repository)
    raise typer.Exit(run_server(settings))


def _lacks(repository: "Repository", name: str, source: str) -> bool:
    from ..checkpoints.source import canonical_name
    from ..runtime.errors import ModelError
    from ..runtime.repository.manifest import read_manifest

    sources, of_source = {}, ""
    for version in repository.versions(name):
        with suppress(ModelError):
            sources[version] = read_manifest(repository.find(name, version)).origin.source
    # A folder that has been deleted since is still recorded under its full path.
    names = {canonical_name(source), str(Path(source).expanduser().resolve())}
    if names.isdisjoint(sources.values()):
        return True
    with suppress(ModelError, KeyError):  # the server says what is broken
        of_source = f"; its live version is of {sources[repository.standing(name)[0]]}"
    ConsoleProgress().note(f"{name} is already exported{of_source}")
    return False


def _export_apart(source: str, name: str, repository: Path) -> None:
    """In a process of its own, so that the server does not keep an export's memory."""
    from .launch import run_child

    arguments = ["export", f"--name={name}", f"--repository={repository}", "--", source]
    if status := run_child(["-m", "maskwell.cli", *arguments]):
        raise typer.Exit(status)
