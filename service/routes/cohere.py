"""Cohere's reranking API. Its errors get their shape in `errors.py`."""

from pydantic import Field
from starlette.responses import Response

from ..calls import current_call
from .answering import Adapter, Asked, Body, reply


class _Rerank(Body):
    query: str
    documents: list[str]
    top_n: int | None = Field(default=None, ge=1)
    max_tokens_per_doc: int | None = Field(default=None, ge=1)
    priority: int | None = Field(default=None, description="Not used: requests take turns.")


async def _rerank(asked: Asked) -> Response:
    """Documents in order of how well they answer a query, as from Cohere."""
    body = _Rerank.parse(asked.content)
    model, ranked = await asked.rerank(**body.model_dump(exclude={"model", "priority"}))
    results = [{"index": each["index"], "relevance_score": each["score"]} for each in ranked]
    call = current_call()
    meta = {"api_version": {"version": "2"}, "tokens": {"input_tokens": call.tokens}}
    return reply(model, {"id": call.request_id, "results": results, "meta": meta})


ADAPTERS = [Adapter("/v2/rerank", _rerank, _Rerank)]
