"""Growing a few trees together, level by level, over rows that are sharded across a worker group.

One pass over a worker's rows learns all the open nodes of a level. It takes them a batch at a time and the workers
add up each batch's histograms, so the memory for them is the same at any depth. Every worker chooses the same splits.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from embedforest import spec
from embedforest.features.folds import uniform
from embedforest.features.text import mix
from embedforest.forests.random.candidates import Candidates
from embedforest.forests.random.splits import (
    BINS,
    BRANCHES,
    COUNT,
    STATS,
    SUM,
    WEIGHT,
    choose_splits,
    count_rows,
    part_rows,
)
from embedforest.runtime.worker_group import WorkerGroup

HISTOGRAM_BYTES = 32 << 20  # of one batch, over all workers
DRAWS = 4  # a node becomes a leaf when so many draws of columns have found no split
LEAF_DIVISOR = 8_000  # the default leaf size is the rows over this, which keeps a tree near 16,000 leaves at most
MIN_LEAF_SIZE = 4


def leaf_size_of(settings: spec.RandomForest, n_rows: int) -> int:
    """A node with no more rows than this is a leaf."""
    return settings.leaf_size or max(MIN_LEAF_SIZE, n_rows // LEAF_DIVISOR)


class NodeSplits(NamedTuple):
    """Of T trees, the roots are nodes 0 to T - 1, and split s makes the three nodes from T + 3s on."""

    node: np.ndarray
    grid: np.ndarray
    last_left: np.ndarray  # bin
    children: np.ndarray  # tallies (splits, BRANCHES, STATS)


class _Open(NamedTuple):
    """Nodes that may yet split."""

    node: np.ndarray
    key: np.ndarray  # uint64: what its draws are hashed from
    depth: np.ndarray
    draws: np.ndarray
    span: np.ndarray  # (nodes, 2): its range of this worker's `order`
    tally: np.ndarray  # (nodes, STATS), over all workers

    def take(self, which: np.ndarray | slice) -> "_Open":
        return _Open(*(array[which] for array in self))


@dataclass(frozen=True)
class Grower:
    bin_indices: np.ndarray  # uint8 (this worker's rows, columns)
    row_keys: np.ndarray  # uint64: a hash of each row's place among all workers' rows
    n_rows: int  # of all workers
    candidates: Candidates
    settings: spec.RandomForest
    gini: bool  # the outcomes are rates
    worker_group: WorkerGroup
    pool: ThreadPoolExecutor

    def grow(self, outcomes: np.ndarray, tree_keys: np.ndarray) -> tuple[np.ndarray, NodeSplits]:
        """The roots' tallies and every split. `outcomes` is float32 (rows, 2): a weight and a weighted outcome."""
        share, weighs = self.settings.row_share, outcomes[:, 0] > 0
        bags = [np.flatnonzero((uniform(self.row_keys, key) < share) & weighs).astype(np.uint32) for key in tree_keys]
        own = [[len(bag), *outcomes[bag].sum(axis=0, dtype=np.float64)] for bag in bags]
        roots, ends = np.sum(self.worker_group.gather(own), axis=0), np.cumsum([0, *map(len, bags)])
        order, zeros = np.concatenate(bags), np.zeros(len(bags), np.int64)
        del bags
        level = _Open(np.arange(len(zeros)), tree_keys, zeros, zeros, np.column_stack([ends[:-1], ends[1:]]), roots)
        found, n_nodes = [NodeSplits(zeros[:0], zeros[:0], zeros[:0], np.empty((0, BRANCHES, STATS)))], len(zeros)
        while len((level := level.take(self._may_split(level))).node):
            batch = max(1, HISTOGRAM_BYTES // (self.worker_group.size * self.candidates.n_drawn * BINS * STATS * 4))
            following: list[_Open] = []
            for at in range(0, len(level.node), batch):
                splits, *opened = self._split(outcomes, order, level.take(slice(at, at + batch)), n_nodes)
                found.append(splits)
                following += opened  # type: ignore[arg-type]
                n_nodes += BRANCHES * len(splits.node)
            level = _Open(*map(np.concatenate, zip(*following, strict=True)))
        return roots, NodeSplits(*map(np.concatenate, zip(*found, strict=True)))

    def _may_split(self, level: _Open) -> np.ndarray:
        settings, (count, weight, total) = self.settings, level.tally.T[[COUNT, WEIGHT, SUM]]
        leaf_size = leaf_size_of(settings, self.n_rows)
        mixed = (total > 0) & (total < weight) if self.gini else True
        shallow = level.depth < (settings.max_depth or np.inf)
        return (count > leaf_size) & mixed & shallow & (level.draws < (DRAWS if self.candidates.n_drawn else 0))

    def _split(
        self, outcomes: np.ndarray, order: np.ndarray, nodes: _Open, n_nodes: int
    ) -> tuple[NodeSplits, _Open, _Open]:
        """A batch's splits, their children, and the nodes that must draw again."""
        grids, size = self.candidates.draw(nodes.key), len(nodes.node)
        shared = self.bin_indices, outcomes, order, self.candidates.bins
        histograms = np.empty((*grids.shape, BINS, STATS), np.float32)
        self._threaded(nodes.tally[:, COUNT], lambda s: count_rows(*shared, nodes.span[s], grids[s], histograms[s]))
        if self.worker_group.size > 1:
            histograms = self.worker_group.add(histograms)
        chosen, children = np.empty((size, 2), np.int64), np.zeros((size, BRANCHES, STATS))
        min_leaf = self.settings.min_leaf
        self._threaded(np.ones(size), lambda s: choose_splits(histograms[s], min_leaf, chosen[s], children[s]))

        splits = chosen[:, 0] >= 0
        parents, failed = nodes.take(splits), nodes.take(~splits)
        made = NodeSplits(parents.node, grids[splits, chosen[splits, 0]], chosen[splits, 1], children[splits])
        spans = np.empty((len(made.node), BRANCHES, 2), np.int64)
        self._threaded(
            parents.tally[:, COUNT],
            lambda s: part_rows(
                self.bin_indices, *shared[2:], parents.span[s], made.grid[s], made.last_left[s], spans[s]
            ),
        )
        keys = mix(~parents.key[:, None], np.arange(BRANCHES, dtype=np.uint64)).ravel()
        depths = np.repeat(parents.depth + 1, BRANCHES)
        tallies = made.children.reshape(-1, STATS)
        born = _Open(n_nodes + np.arange(len(keys)), keys, depths, 0 * depths, spans.reshape(-1, 2), tallies)
        return made, born, failed._replace(key=mix(~failed.key, np.uint64(BRANCHES)), draws=failed.draws + 1)

    def _threaded(self, costs: np.ndarray, work: Callable[[slice], None]) -> None:
        """Run `work` on runs of the nodes, of about equal cost."""
        n_runs = 1 if self.worker_group.threads == 1 else 4 * self.worker_group.threads
        ends = np.searchsorted(costs.cumsum(), np.linspace(0, costs.sum(), n_runs + 1)[1:-1])
        edges = np.unique([0, *ends, len(costs)])
        list((self.pool.map if n_runs > 1 else map)(work, map(slice, edges[:-1], edges[1:])))
