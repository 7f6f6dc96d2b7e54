"""The server's routes."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException

from trimtab.serve.errors import ApiError
from trimtab.serve.exchange import ChatExchange, Service, json_response
from trimtab.serve.following import Followed
from trimtab.serve.guards import require_access

SECONDS_BETWEEN_LOOKS = 1.0
"""How often a server looks for a new approval."""


async def _follow(followed: Followed) -> None:
    while True:
        await asyncio.sleep(SECONDS_BETWEEN_LOOKS)
        await asyncio.to_thread(followed.refresh)


def _metrics_text(service: Service) -> bytes:
    metrics, deployment = service.metrics, service.followed.current
    metrics.in_flight.set(service.in_flight)
    metrics.rows.set(len(service.source.worker.scheduler.running))
    metrics.behind.set(service.followed.problem is not None)
    metrics.serving.info(
        {"version": deployment.version, "monitor": deployment.monitor.name if deployment.monitor else ""}
    )
    return generate_latest(metrics.registry)


def create_app(service: Service) -> FastAPI:
    """FastAPI's own pages of documentation are left out, since they load scripts from other hosts."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        following = asyncio.create_task(_follow(service.followed))
        yield
        following.cancel()
        await service.source.close()

    app = FastAPI(lifespan=lifespan, openapi_url=None)

    @app.exception_handler(ApiError)
    async def refused(_: Request, error: ApiError) -> Response:
        return json_response(error.body, error.status)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        message = "This server has POST /v1/chat/completions, and GET /v1/models, /health and /metrics."
        return await refused(request, ApiError(error.status_code, "unknown_url", message))

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        require_access(request, service.settings)
        return Response(_metrics_text(service), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        require_access(request, service.settings)
        return json_response(await service.source.models(service.call_for(request, {})))

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        require_access(request, service.settings)
        return ChatExchange(service, request)

    return app
