"""Each input column's contribution to each row's score."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from embedforest.errors import InputError
from embedforest.inspection.columns import ModelView
from embedforest.inspection.mixtures import block_rows


@dataclass(frozen=True, eq=False)
class Explanation:
    """`scores` is `base` plus the sum of `contributions` over its columns. Multiclass adds a last axis of classes.

    A score is log odds for a binary task, logits that sum to 0 for multiclass, and otherwise the prediction itself.
    """

    columns: list[str]
    contributions: np.ndarray  # (rows, columns)
    base: np.ndarray  # (rows): the mean score of the validation rows. It differs between rows only by rounding.
    scores: np.ndarray  # (rows)

    def to_arrow(self) -> pa.Table:
        """The columns `score`, `base_score` and `contribution.NAME`. For multiclass each holds a list by class."""
        named = {"score": self.scores, "base_score": self.base}
        named |= {f"contribution.{name}": self.contributions[:, number] for number, name in enumerate(self.columns)}
        return pa.table(
            {
                name: array if array.ndim == 1 else pa.FixedSizeListArray.from_arrays(array.ravel(), array.shape[1])
                for name, array in named.items()
            }
        )

    def to_pandas(self) -> Any:
        return self.to_arrow().to_pandas()


def explain_in_blocks(
    model: ModelView, block: Callable[[pa.Table], tuple[np.ndarray, np.ndarray]], table: pa.Table, threads: int
) -> Explanation:
    """`block` gives the contributions (rows, outputs, input columns) and the raw scores of a slice of the table."""
    if threads < 1:
        raise InputError(f"threads must be at least 1, not {threads}.")
    target, size = model.target, block_rows(model)
    contributions = np.empty((table.num_rows, len(model.columns), target.n_outputs))
    scores = np.empty((table.num_rows, target.n_outputs))

    def explain_block(start: int) -> None:
        sums, scores[start : start + size] = block(table.slice(start, size))
        contributions[start : start + size] = sums.transpose(0, 2, 1) * target.scale

    with ThreadPoolExecutor(threads) as pool:
        list((pool.map if threads > 1 else map)(explain_block, range(0, table.num_rows, size)))
    scores = scores * target.scale + target.centre
    if target.output_per_class:  # what moves every class alike changes no probability
        contributions -= contributions.mean(axis=2, keepdims=True)
        scores -= scores.mean(axis=1, keepdims=True)
    else:
        contributions, scores = contributions[..., 0], scores[:, 0]
    return Explanation(model.columns, contributions, scores - contributions.sum(axis=1), scores)
