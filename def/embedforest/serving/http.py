"""The HTTP server: JSON and Arrow bodies, MLflow's `/invocations`, health and Prometheus metrics."""

import asyncio
import hmac
import ipaddress
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import prometheus_client
import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from embedforest.errors import InputError
from embedforest.serving import bodies
from embedforest.serving.following import Follower

INLINE_BYTES = 16_384  # a smaller body is scored on the event loop: handing it to a thread would take longer
LATENCY_BUCKETS = (1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.1, 0.5, 2.5)
TOKEN_VARIABLE = "EMBEDFOREST_TOKEN"
log = logging.getLogger("uvicorn.error")


class Service:
    def __init__(self, follower: Follower, token: str | None, max_body_bytes: int) -> None:
        self.follower, self.token, self.max_body_bytes = follower, token, max_body_bytes
        self.registry = registry = prometheus_client.CollectorRegistry()
        self.requests = prometheus_client.Counter("embedforest_requests", "By status.", ["status"], registry=registry)
        self.rows = prometheus_client.Counter("embedforest_rows", "Rows scored.", registry=registry)
        self.seconds = prometheus_client.Histogram(
            "embedforest_request_seconds", "Time to answer a request.", buckets=LATENCY_BUCKETS, registry=registry
        )
        self.failed_swaps = prometheus_client.Counter(
            "embedforest_failed_swaps", "Checks for a new model that failed.", registry=registry
        )

    def _authorise(self, request: Request) -> None:
        if self.token is not None:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode("latin-1"), self.token.encode()):
                raise HTTPException(401, "Send the header Authorization: Bearer TOKEN.", {"WWW-Authenticate": "Bearer"})

    async def _body(self, request: Request) -> bytes:
        chunks, size = [], int(request.headers.get("content-length", 0))
        if size <= self.max_body_bytes:
            size = 0
            async for chunk in request.stream():
                chunks.append(chunk)
                if (size := size + len(chunk)) > self.max_body_bytes:
                    break
        if size > self.max_body_bytes:
            raise HTTPException(413, f"The body is over the limit of {self.max_body_bytes:,} bytes. Send fewer rows.")
        return b"".join(chunks)

    async def score(self, request: Request) -> Response:
        started = time.perf_counter()
        self._authorise(request)
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if media_type not in bodies.ANSWERS:
            raise HTTPException(415, f"Content-Type must be one of {', '.join(bodies.ANSWERS)}.")
        body, answer = await self._body(request), bodies.ANSWERS[media_type]
        model, version = self.follower.current
        try:
            scored = answer(model, body) if len(body) <= INLINE_BYTES else await run_in_threadpool(answer, model, body)
        except InputError as error:
            raise HTTPException(400, str(error)) from None
        self.requests.labels("200").inc()
        self.rows.inc(scored.rows)
        self.seconds.observe(time.perf_counter() - started)
        return Response(scored.content, media_type=scored.media_type, headers={"Model-Version": version})

    async def refusal(self, _: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        self.requests.labels(str(error.status_code)).inc()
        return JSONResponse({"message": error.detail}, error.status_code, error.headers)

    async def health(self, _: Request) -> Response:
        return JSONResponse({"status": "ok", "version": self.follower.current[1]})

    async def metrics(self, request: Request) -> Response:
        self._authorise(request)
        exposition = prometheus_client.generate_latest(self.registry)
        return Response(exposition, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def follow(self, poll_seconds: float) -> None:
        while True:
            await asyncio.sleep(poll_seconds)
            try:
                if await run_in_threadpool(self.follower.refresh):
                    log.warning("Now serving version %s", self.follower.current[1])
            except Exception as error:  # whatever went wrong, the present model must keep serving
                self.failed_swaps.inc()
                log.warning("Still serving version %s: %s", self.follower.current[1], error)

    def app(self, poll_seconds: float) -> Starlette:
        @asynccontextmanager
        async def lifespan(_: Starlette) -> AsyncIterator[None]:
            following = asyncio.create_task(self.follow(poll_seconds))
            yield
            following.cancel()

        routes = [
            *(Route(path, self.score, methods=["POST"]) for path in ("/invocations", "/predict")),
            *(Route(path, self.health) for path in ("/health", "/ping")),
            Route("/metrics", self.metrics),
        ]
        return Starlette(routes=routes, exception_handlers={HTTPException: self.refusal}, lifespan=lifespan)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def serve(location: str, host: str, port: int, token: str | None, max_body_bytes: int, poll_seconds: float) -> None:
    if not token and not _is_loopback(host):
        raise InputError(f"Serving on {host!r} reaches beyond this machine, so it needs a token. Set {TOKEN_VARIABLE}.")
    app = Service(Follower(location), token or None, max_body_bytes).app(poll_seconds)
    uvicorn.run(app, host=host, port=port, access_log=False, proxy_headers=False, server_header=False)
