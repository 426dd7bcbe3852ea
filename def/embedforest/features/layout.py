"""The order of the stacking vector's tabular columns, which needs no data. The featuriser's kernels write them so."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from embedforest.features import overlap
from embedforest.features.rows import Inputs


class TabularColumn(NamedTuple):
    role: Literal["number", "one_hot", "length", "overlap", "counting", "linear"]
    function: str  # as `inspect` names it
    raw_columns: Sequence[int]  # what it is made from, numbering fields and then numbers; a cross is padded with -1
    part: int = 0  # the ID's rank, or which length, measure, counting feature or output


@dataclass(frozen=True)
class Layout:
    inputs: Inputs
    n_grams: int
    n_outputs: int
    one_hots: Sequence[Sequence[int]]  # each a category and a rank in its vocabulary
    pairs: Sequence[Sequence[int]]  # the texts that are compared
    with_overlap: bool
    crosses: Sequence[Sequence[int]]
    features_a_cross: int  # a count, then rates
    n_linear: int

    def label_free(self) -> Iterator[TabularColumn]:
        inputs = self.inputs
        for number in range(len(inputs.number_sources)):
            yield TabularColumn("number", "", [len(inputs.fields) + number])
        for category, rank in self.one_hots:
            function = f"is_commonest_{rank}" if rank else "is_rare"
            yield TabularColumn("one_hot", function, [inputs.n_bags + category], rank)
        if self.with_overlap:
            for bag in range(inputs.n_bags):
                yield from (TabularColumn("length", name, [bag], k) for k, name in enumerate(overlap.LENGTHS))
            for pair in self.pairs:
                for k, name in enumerate(overlap.MEASURES):
                    yield TabularColumn("overlap", name.replace(" ", "_"), pair, k)

    def from_labels(self) -> Iterator[TabularColumn]:
        for cross in self.crosses:
            for k in range(self.features_a_cross):
                rate = "rate" if self.features_a_cross == 2 else f"rate_{k}"
                yield TabularColumn("counting", rate if k else "count", cross, k)
        yield from (TabularColumn("linear", "linear_score", [], k) for k in range(self.n_linear))

    @cached_property
    def columns(self) -> list[TabularColumn]:
        return [*self.label_free(), *self.from_labels()]
