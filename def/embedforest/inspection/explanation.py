"""Each input column's contribution to each row's score."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from embedforest.errors import InputError
from embedforest.features.quantising import MISSING
from embedforest.features.rows import Rows
from embedforest.inspection.columns import StackColumns
from embedforest.inspection.mixtures import Mixtures, block_rows
from embedforest.inspection.tree_shap import TreeShap
from embedforest.model.model import Model
from embedforest.model.segments import SegmentMix
from embedforest.tables.columns import as_table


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


class Explainer:
    """What explaining a model needs to work out only once. Threads may share it."""

    def __init__(self, model: Model) -> None:
        self.model, self.stack, self.trees = model, StackColumns(model), TreeShap(model.forest)
        self.own = {name: TreeShap(each) for name, each in model.own.items()} if isinstance(model, SegmentMix) else {}

    def block(self, rows: Rows, segments: Iterable[tuple[str, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
        """Contributions (rows, outputs, columns) and raw scores. `segments` has each segment's row numbers."""
        model = self.model
        (bin_indices, offset), mixtures = model.stacking_vector(rows), Mixtures(self.stack, rows)
        scores, values = (
            model.forest.predict_binned(bin_indices) + offset,
            np.where(bin_indices == MISSING, np.nan, bin_indices),
        )
        of_stack, sums = self.trees.values(values), model.linear_weight * mixtures.linear
        if model.head_weight:
            sums += model.head_weight * mixtures.head
        if isinstance(model, SegmentMix):
            for name, members in segments:
                scores[members] += model.own[name].predict_binned(bin_indices[members])
                of_stack[members] += self.own[name].values(values[members])
                sums[members, :, model.columns.index(model.segment_column)] += self.own[name].expected
        return sums + mixtures.to_inputs(of_stack) - model.averages.get("contributions", 0.0), scores

    def explain(self, rows: Any, threads: int) -> Explanation:
        if threads < 1:
            raise InputError(f"threads must be at least 1, not {threads}.")
        model, target = self.model, self.model.target
        table = as_table(rows, model.columns)
        contributions = np.empty((table.num_rows, len(model.columns), target.n_outputs))
        scores, size = np.empty((table.num_rows, target.n_outputs)), block_rows(model)

        def explain_block(start: int) -> None:
            part = table.slice(start, size)
            segments = model.segment_rows(part) if isinstance(model, SegmentMix) else ()
            sums, scores[start : start + size] = self.block(model.featuriser.inputs.pack(part), segments)
            contributions[start : start + size] = sums.transpose(0, 2, 1) * target.scale

        with ThreadPoolExecutor(threads) as pool:
            list((pool.map if threads > 1 else map)(explain_block, range(0, table.num_rows, size)))
        scores = scores * target.scale + target.centre
        if target.task == "multiclass":  # what moves every class alike changes no probability
            contributions -= contributions.mean(axis=2, keepdims=True)
            scores -= scores.mean(axis=1, keepdims=True)
        else:
            contributions, scores = contributions[..., 0], scores[:, 0]
        return Explanation(model.columns, contributions, scores - contributions.sum(axis=1), scores)
