"""A connection from each worker of a group to every other, made on the address that the group knows it by."""

import secrets
import select
import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from embedforest.runtime.worker_group import WorkerGroup

WAIT_SECONDS = 600.0  # for a worker that is alive but silent
GREETING_SECONDS = 10.0
TOKEN_BYTES = 32


@dataclass(frozen=True)
class Peers:
    sockets: dict[int, socket.socket]  # by rank; they don't block

    def exchange(self, outgoing: Mapping[int, memoryview], incoming: Mapping[int, memoryview]) -> None:
        """Send bytes to the other ranks and fill buffers from them, all at once, so that no two wait for each other."""
        unsent, unfilled = (
            {self.sockets[rank]: view for rank, view in views.items() if rank in self.sockets and len(view)}
            for views in (outgoing, incoming)
        )
        while unsent or unfilled:
            waiting = select.poll()
            for link in {*unsent, *unfilled}:
                waiting.register(
                    link, (select.POLLOUT if link in unsent else 0) | (select.POLLIN if link in unfilled else 0)
                )
            if not waiting.poll(WAIT_SECONDS * 1_000):
                raise TimeoutError(f"another worker sent nothing for {WAIT_SECONDS:.0f} s")
            for views, move in ((unsent, socket.socket.send), (unfilled, socket.socket.recv_into)):
                for link, view in list(views.items()):
                    with suppress(BlockingIOError):
                        if not (moved := move(link, view)):
                            raise ConnectionError("another worker closed its connection")
                        views[link] = view[moved:]
                        if moved == len(view):
                            del views[link]


def _accept(listener: socket.socket, tokens: list[bytes]) -> tuple[int, socket.socket]:
    """The next worker to connect, and its rank. A caller without a worker's token is dropped."""
    while True:
        link = listener.accept()[0]
        link.settimeout(GREETING_SECONDS)
        with suppress(OSError):
            if (token := link.recv(TOKEN_BYTES, socket.MSG_WAITALL)) in tokens:
                return tokens.index(token), link
        link.close()


@contextmanager
def connected(worker_group: WorkerGroup) -> Iterator[Peers]:
    """All ranks must call it. Each calls the ranks below it, and listens only until those above have called."""
    with ExitStack() as opened:
        sockets = {}
        family = socket.AF_INET6 if ":" in worker_group.host else socket.AF_INET
        with socket.create_server((worker_group.host, 0), family=family, backlog=worker_group.size) as listener:
            listener.settimeout(WAIT_SECONDS)
            gathered = worker_group.gather((listener.getsockname()[:2], secrets.token_bytes(TOKEN_BYTES)))
            tokens = [token for _, token in gathered]
            for rank, (address, _) in enumerate(gathered[: worker_group.rank]):
                sockets[rank] = opened.enter_context(socket.create_connection(address, WAIT_SECONDS))
                sockets[rank].sendall(tokens[worker_group.rank])
            while len(sockets) < worker_group.size - 1:
                rank, link = _accept(listener, tokens)
                sockets[rank] = opened.enter_context(link)
        for link in sockets.values():
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link.setblocking(False)
        yield Peers(sockets)
