"""The HTTP server: JSON and Arrow bodies, MLflow's `/invocations`, health and Prometheus metrics."""

import hmac
import ipaddress
import json
import logging
import os
import threading
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import prometheus_client
import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from embedforest.errors import InputError, RunError
from embedforest.model.model import Model
from embedforest.serving import bodies, events
from embedforest.serving.deadlines import TimedProtocol
from embedforest.serving.following import Follower

INLINE_BYTES = 16_384  # a smaller body is scored on the event loop: handing it to a thread would take longer
LATENCY_BUCKETS = (1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.1, 0.5, 2.5)
MAX_MESSAGE_LENGTH = 2_000
DRAIN_SECONDS, EXIT_SECONDS = 15, 5  # on stopping: for the requests in progress, and then for the threads that score
TOKEN_VARIABLE = "EMBEDFOREST_TOKEN"
log = logging.getLogger("uvicorn.error")


def _json_response(content: Any, status: int = 200, headers: Any = None) -> Response:
    """In ASCII, since a client's column name may hold a lone surrogate, which UTF-8 can't encode."""
    return Response(json.dumps(content), status, headers, bodies.JSON)


class Service:
    def __init__(self, follower: Follower, token: str | None, max_body_bytes: int) -> None:
        self.follower, self.token, self.max_body_bytes = follower, token, max_body_bytes
        self.registry = registry = prometheus_client.CollectorRegistry()
        self.requests = prometheus_client.Counter("embedforest_requests", "By status.", ["status"], registry=registry)
        self.rows = prometheus_client.Counter("embedforest_rows", "Rows scored.", registry=registry)
        self.seconds = prometheus_client.Histogram(
            "embedforest_request_seconds", "Time to answer a request.", buckets=LATENCY_BUCKETS, registry=registry
        )
        self.events = prometheus_client.Counter("embedforest_events", "Events acknowledged.", registry=registry)
        self.stale_rows = prometheus_client.Counter(
            "embedforest_stale_rows", "Rows in requests that were scored from a stale history.", registry=registry
        )
        self.was_stale = False  # the last request that was scored
        self.failed_swaps = prometheus_client.Counter(
            "embedforest_failed_swaps", "Checks for a new model that failed.", registry=registry
        )
        prometheus_client.Gauge(
            "embedforest_model_held_back", "1 while a newer model waits to be accepted.", registry=registry
        ).set_function(lambda: follower.held_back is not None)

    def _authorise(self, request: Request) -> None:
        if self.token is not None:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode("latin-1"), self.token.encode()):
                raise HTTPException(401, "Send the header Authorization: Bearer TOKEN.", {"WWW-Authenticate": "Bearer"})

    async def _body(self, request: Request) -> bytes:
        chunks, size = [], int(request.headers.get("content-length", 0))
        if size <= self.max_body_bytes:
            size = 0
            try:
                async for chunk in request.stream():
                    chunks.append(chunk)
                    if (size := size + len(chunk)) > self.max_body_bytes:
                        break
            except ClientDisconnect:
                raise HTTPException(408, "The connection ended before the body did.") from None
        if size > self.max_body_bytes:
            raise HTTPException(413, f"The body is over the limit of {self.max_body_bytes:,} bytes. Send fewer rows.")
        return b"".join(chunks)

    async def _answer(
        self, request: Request, answers: Mapping[str, Callable[[Model, bytes], bodies.Answer]], may_wait: bool
    ) -> tuple[bodies.Answer, dict[str, str]]:
        """With the headers to send. Work that `may_wait` for a disk or a network is kept off the event loop."""
        self._authorise(request)
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if media_type not in bodies.ANSWERS:
            raise HTTPException(415, f"Content-Type must be one of {', '.join(bodies.ANSWERS)}.")
        body, answer = await self._body(request), answers[media_type]
        model, version = self.follower.current
        may_wait = may_wait or bool(model.history and model.live_history.is_remote)
        is_quick = len(body) <= INLINE_BYTES and b'"explain"' not in body and not may_wait
        try:
            answered = answer(model, body) if is_quick else await run_in_threadpool(answer, model, body)
        except InputError as error:
            raise HTTPException(400, str(error)[:MAX_MESSAGE_LENGTH]) from None
        except RunError as error:
            raise HTTPException(503, f"{error} Send the request again.") from None
        self.requests.labels("200").inc()
        return answered, {"Model-Version": version}

    async def observe(self, request: Request) -> Response:
        taken, headers = await self._answer(request, events.OBSERVERS, may_wait=True)
        self.events.inc(taken.rows)
        return Response(taken.content, media_type=taken.media_type, headers=headers)

    async def score(self, request: Request) -> Response:
        started = time.perf_counter()
        scored, headers = await self._answer(request, bodies.ANSWERS, may_wait=False)
        if scored.is_stale:
            headers["History-Stale"] = "true"
            self.stale_rows.inc(scored.rows)
            if not self.was_stale:
                log.warning("Scoring from a stale history. Check that events and labels reach /events.")
        self.was_stale = scored.is_stale
        self.rows.inc(scored.rows)
        self.seconds.observe(time.perf_counter() - started)
        return Response(scored.content, media_type=scored.media_type, headers=headers)

    async def refusal(self, _: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        self.requests.labels(str(error.status_code)).inc()
        return _json_response({"message": error.detail}, error.status_code, error.headers)

    async def failure(self, request: Request, _: Exception) -> Response:
        return await self.refusal(request, HTTPException(500, "The server failed. Its log has the cause."))

    async def health(self, _: Request) -> Response:
        """A server that holds a model back still answers, so its status stays ok."""
        content: dict[str, Any] = {"status": "ok", "version": self.follower.current[1]}
        if held := self.follower.held_back:
            content["held_back"] = {"version": held.version, "columns": list(held.changes)}
        if (model := self.follower.current[0]).history:
            content["history"] = model.live_history.status() | {"stale": self.was_stale}
        return _json_response(content)

    async def metrics(self, request: Request) -> Response:
        self._authorise(request)
        exposition = prometheus_client.generate_latest(self.registry)
        return Response(exposition, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    def follow(self, poll_seconds: float, stopped: threading.Event) -> None:
        follower = self.follower
        while not stopped.wait(poll_seconds):
            version, held = follower.current[1], follower.held_back
            try:
                follower.refresh()
                if (model := follower.current[0]).history:
                    model.live_history.refresh()  # so that an idle server's next request has little to catch up on
            except Exception as error:  # whatever went wrong, the present model must keep serving
                self.failed_swaps.inc()
                log.warning("Still serving version %s: %s", version, error)
            if follower.current[1] != version:
                log.warning("Now serving version %s", follower.current[1])
            elif follower.held_back and follower.held_back != held:
                log.warning(
                    "Version %s is held back: %s. Once callers are ready, restart the server, or for a registered "
                    "model run `embedforest rollback --to VERSION --accept COLUMN`.",
                    follower.held_back.version,
                    "; ".join(follower.held_back.changes.values()),
                )

    def app(self, poll_seconds: float) -> Starlette:
        @asynccontextmanager
        async def lifespan(_: Starlette) -> AsyncIterator[None]:
            stopped = threading.Event()
            threading.Thread(target=self.follow, args=[poll_seconds, stopped], daemon=True).start()
            yield
            stopped.set()
            last_resort = threading.Timer(EXIT_SECONDS, os._exit, [1])  # a thread in a kernel can't be interrupted
            last_resort.daemon = True
            last_resort.start()

        routes = [
            *(Route(path, self.score, methods=["POST"]) for path in ("/invocations", "/predict")),
            *(Route(path, self.health) for path in ("/health", "/ping")),
            Route("/events", self.observe, methods=["POST"]),
            Route("/metrics", self.metrics),
        ]
        handlers = {HTTPException: self.refusal, Exception: self.failure}
        return Starlette(routes=routes, exception_handlers=handlers, lifespan=lifespan)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def serve(
    location: str,
    host: str,
    port: int,
    token: str | None,
    max_body_bytes: int,
    poll_seconds: float,
    timeout_seconds: float,
    state: str | None = None,
) -> None:
    if not token and not _is_loopback(host):
        raise InputError(f"Serving on {host!r} reaches beyond this machine, so it needs a token. Set {TOKEN_VARIABLE}.")
    uvicorn.run(
        Service(Follower(location, state or events.default_state(location)), token or None, max_body_bytes).app(
            poll_seconds
        ),
        host=host,
        port=port,
        http=partial(TimedProtocol, seconds=timeout_seconds),  # type: ignore[arg-type]
        ws="none",
        timeout_graceful_shutdown=DRAIN_SECONDS,
        access_log=False,
        proxy_headers=False,
        server_header=False,
    )
