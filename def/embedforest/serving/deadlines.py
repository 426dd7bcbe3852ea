"""Time limits on each HTTP connection. Uvicorn has one only for the idle time between requests."""

import asyncio
import json
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

STOPPING_SECONDS = 5.0  # once the server is stopping, for a request that is still on its way


class TimedProtocol(HttpToolsProtocol):
    """A client has `seconds` to begin a request, to send all of it, and to read the answer. Scoring isn't timed."""

    def __init__(self, *arguments: Any, seconds: float, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._seconds, self._receiving = seconds, False
        self._timer: asyncio.TimerHandle | None = None

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _start_timer(self) -> None:
        self._stop_timer()
        self._timer = self.loop.call_later(self._seconds, self._expire)

    def _expire(self) -> None:
        if self._receiving and not self.transport.is_closing():
            body = json.dumps({"message": f"The request didn't arrive within {self._seconds:g} s. Send it again."})
            head = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close"
            self.transport.write(f"HTTP/1.1 408 Request Timeout\r\n{head}\r\n\r\n{body}".encode())
        self.transport.abort()  # `close` would wait for a client that doesn't read

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._receiving = True
        self._start_timer()

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._receiving = False
        if self.cycle and not self.cycle.response_complete:
            self._stop_timer()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._start_timer()

    def shutdown(self) -> None:
        super().shutdown()
        self._seconds = min(self._seconds, STOPPING_SECONDS)
        if self._timer:
            self._start_timer()
