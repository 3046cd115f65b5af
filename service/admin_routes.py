"""What the routes of versions and of jobs share, and the routes of versions."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from pydantic import PositiveInt
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ..runtime.errors import ConflictError, ModelError
from ..runtime.repository import Repository, split_version
from ..runtime.versions import describe_versions, remove, roll_back
from ..tasks.validation import Parameters
from .bodies import parse_object
from .calls import log
from .errors import error_response, json_response
from .handlers import Handlers

Action = Callable[[Request, Handlers], Awaitable[Any]]


class _Rollback(Parameters):
    version: PositiveInt | None = None


def admin_route(method: str, path: str, action: Action, handlers: Callable[[], Handlers]) -> Route:
    """The key is checked here, beside the action, so that no spelling of a path gets round it."""

    async def endpoint(request: Request) -> Response:
        try:
            handlers().keys.check_admin(request.headers.get("authorization"))
            answer = await action(request, handlers())
            return answer if isinstance(answer, Response) else json_response(answer)
        except OSError as error:
            return error_response(
                ModelError(
                    f"the repository cannot be changed or read ({error.strerror}); check that it "
                    "is writable, and has free space"
                )
            )
        except Exception as error:
            return error_response(error)

    return Route(path, endpoint, methods=[method])


async def _list(request: Request, handlers: Handlers) -> dict[str, Any]:
    name, repository = request.path_params["name"], Repository(handlers.settings.repository)
    versions = await asyncio.to_thread(describe_versions, repository, name)
    faults = {x["version"]: x["problem"] for x in handlers.catalog.broken if x["name"] == name}
    for each in versions:
        if each["version"] in faults:
            each["problem"] = faults[each["version"]]
    return {"name": name, "versions": versions}


async def _roll_back(request: Request, handlers: Handlers) -> dict[str, Any]:
    body = await request.body()
    asked = _Rollback.parse(parse_object(body, 'send {"version": N}') if body.strip() else {})
    name, repository = request.path_params["name"], Repository(handlers.settings.repository)
    version = await asyncio.to_thread(roll_back, repository, name, asked.version)
    log("rolled_back", model=name, version=version)
    await handlers.catalog.refresh()
    return await _list(request, handlers)


async def _remove(request: Request, handlers: Handlers) -> dict[str, Any]:
    name, version = split_version(request.path_params["name"])
    if (serving := handlers.catalog.live.get(name)) and serving.version == version:
        raise ConflictError(f"version {version} of {name} is serving; roll back to another first")
    await asyncio.to_thread(remove, Repository(handlers.settings.repository), name, version)
    log("removed", model=name, version=version)
    await handlers.catalog.refresh()
    return {"removed": request.path_params["name"]}


VERSION_ROUTES: list[tuple[str, str, Action]] = [
    ("GET", "/models/{name}/versions", _list),
    ("POST", "/models/{name}/rollback", _roll_back),
    ("DELETE", "/models/{name}", _remove),
]
