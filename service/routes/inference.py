"""The routes in the Hugging Face Inference shape, mounted on the BentoML service."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar, cast

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from ...tasks.errors import quote
from ...tasks.generation import Generation
from ..bodies import parse_inference_body
from ..calls import current_call
from ..catalog.served import Served
from ..errors import error_response, failure, json_response
from ..handlers import Handlers
from ..jobs.routes import JOB_ROUTES
from ..metrics import exposition
from ..replies import json_reply
from ..streaming import EventStream
from .admin import VERSION_ROUTES, admin_route
from .openapi import document
from .schemas import TYPED_REQUESTS

T = TypeVar("T")
_ROUTES = ["GET /models", "POST /models/NAME", *(f"POST {path}" for path in TYPED_REQUESTS)]


def build_routes(handlers: Callable[[], Handlers], openapi: Callable[[], Any]) -> Starlette:
    async def index(_: Request) -> Response:
        return json_response({"name": "Maskwell", "routes": _ROUTES, "openapi": "/docs.json"})

    async def list_models(_: Request) -> Response:
        catalog = handlers().catalog
        models = [each.describe() for each in catalog.live.values()]
        return json_response({"models": models, "broken": catalog.broken})

    async def one_model(request: Request) -> Response:
        try:
            model = await handlers().find(request.path_params["name"])
            if request.method != "POST":
                return reply(model, model.describe())
            inputs, parameters, is_stream = parse_inference_body(await request.body())
            if is_stream:
                return await reply_with_stream(request, handlers(), model, inputs, parameters)
            is_list = isinstance(inputs, list)
            work = handlers().predict(model, inputs if is_list else [inputs], parameters)
            results = await unless_disconnected(request, work)
            wrapped = is_list or model.pipeline.task.wraps_lone_result
            return reply(model, results if wrapped else results[0])
        except Exception as error:
            return error_response(error)

    async def describe_api(_: Request) -> Response:
        return json_response(document(openapi(), handlers().catalog.live))

    def show_metrics(_: Request) -> Response:
        return Response(exposition(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def wrong_route(request: Request) -> Response:
        current_call().outcome = "not_found"
        asked = f"{request.method} {quote(request.url.path)}"
        return failure(404, "not_found", f"there is no {asked}; use {', '.join(_ROUTES)}")

    return Starlette(
        routes=[
            Route("/models/{name}", one_model, methods=["POST"]),  # first: routes are tried in turn
            Route("/", index),
            Route("/docs.json", describe_api),
            Route("/metrics", show_metrics),
            Route("/models", list_models),
            *(admin_route(*each, handlers) for each in VERSION_ROUTES + JOB_ROUTES),
            Route("/models/{name:path}", one_model, methods=["GET", "POST"]),
            Route("/{path:path}", wrong_route, methods=["GET", "POST", "PUT", "PATCH", "DELETE"]),
        ]
    )


def reply(model: Served, content: Any) -> Response:
    return json_reply(content, _headers(model))


async def reply_with_stream(
    request: Request, handlers: Handlers, model: Served, item: Any, parameters: Mapping[str, Any]
) -> Response:
    tokens = handlers.stream(model, item, parameters)
    first = await unless_disconnected(request, anext(tokens))
    return EventStream(cast(Generation, model.pipeline.task), first, tokens, _headers(model))


def _headers(model: Served) -> dict[str, str]:
    return {"X-Model-Name": model.name, "X-Model-Version": str(model.version)}


async def unless_disconnected(request: Request, work: Awaitable[T]) -> T:
    """Do `work`, but drop it if the client leaves. The request's body must have been read."""
    task = asyncio.ensure_future(work)
    departure = asyncio.ensure_future(request.receive())  # after the body, only that can come
    try:
        await asyncio.wait((task, departure), return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        departure.cancel()
