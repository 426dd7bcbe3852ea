"""LightGBM's two collective operations, over our own connections.

LightGBM's own sockets listen on every interface and let anyone in, and it has no setting for either.
"""

import ctypes
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, c_int, c_int32, c_void_p
from typing import Any

from lightgbm.basic import _LIB, _safe_call

from embedforest.errors import RunError
from embedforest.forests.peers import Peers, connected
from embedforest.runtime.worker_group import WorkerGroup

# The signatures in LightGBM's include/LightGBM/meta.h. Sizes and starts are in bytes.
_Sizes = POINTER(c_int32)
_Reduce = CFUNCTYPE(None, c_void_p, c_void_p, c_int, c_int32)
_AllGather = CFUNCTYPE(None, c_void_p, c_int32, _Sizes, _Sizes, c_int, c_void_p, c_int32)
_ReduceScatter = CFUNCTYPE(None, c_void_p, c_int32, c_int, _Sizes, _Sizes, c_int, c_void_p, c_int32, POINTER(_Reduce))


def _blocks(address: int, starts: Any, sizes: Any, count: int) -> dict[int, memoryview]:
    """Each rank's stretch of one of LightGBM's buffers."""
    return {
        rank: memoryview((ctypes.c_char * sizes[rank]).from_address(address + starts[rank])).cast("B")
        if sizes[rank]
        else memoryview(b"")
        for rank in range(count)
    }


class Collectives:
    """An exception can't pass through LightGBM. So a failure is kept for `checked` to raise, and until then each call
    answers from this rank's data alone.
    """

    def __init__(self, peers: Peers, rank: int) -> None:
        self.peers, self.rank = peers, rank
        self.failure: OSError | None = None
        self.callbacks = _ReduceScatter(self._reduce_scatter), _AllGather(self._all_gather)

    def _exchange(self, outgoing: Mapping[int, memoryview], incoming: Mapping[int, memoryview]) -> bool:
        try:
            if not self.failure:
                self.peers.exchange(outgoing, incoming)
        except OSError as error:
            self.failure = error
        return not self.failure

    def _all_gather(self, source: int, size: int, starts: Any, sizes: Any, count: int, target: int, _: int) -> None:
        own = memoryview(ctypes.string_at(source, size))  # a copy, since the source may lie in the target
        blocks = _blocks(target, starts, sizes, count)
        exchanged = self._exchange(dict.fromkeys(blocks, own), blocks)
        for block in [blocks[self.rank]] if exchanged else blocks.values():
            if len(block) == size > 0:
                block[:] = own

    def _reduce_scatter(
        self, source: int, _: int, item: int, starts: Any, sizes: Any, count: int, target: int, __: int, reduce: Any
    ) -> None:
        """Each rank gets the sum of one block. It is summed in rank order, so it doesn't depend on who is quickest."""
        size = sizes[self.rank]
        received = {rank: ctypes.create_string_buffer(size) for rank in self.peers.sockets if size}
        incoming = {rank: memoryview(buffer).cast("B") for rank, buffer in received.items()}
        exchanged = self._exchange(_blocks(source, starts, sizes, count), incoming)
        ctypes.memmove(target, source + starts[self.rank], size)
        for rank in sorted(received) if exchanged else ():
            reduce.contents(received[rank], target, item, size)

    @contextmanager
    def checked(self) -> Iterator[None]:
        """Around each call into LightGBM."""
        try:
            yield
        finally:
            if self.failure:
                raise RunError(f"A LightGBM worker lost another ({self.failure})")


@contextmanager
def networked(worker_group: WorkerGroup) -> Iterator[Collectives]:
    """Boosters that this thread makes in the block train with the other ranks. Datasets must be made before it."""
    if worker_group.size == 1:
        yield Collectives(Peers({}), worker_group.rank)
        return
    with connected(worker_group) as peers:
        collectives = Collectives(peers, worker_group.rank)
        _safe_call(_LIB.LGBM_NetworkInitWithFunctions(worker_group.size, worker_group.rank, *collectives.callbacks))
        try:
            yield collectives
        finally:
            _safe_call(_LIB.LGBM_NetworkFree())
