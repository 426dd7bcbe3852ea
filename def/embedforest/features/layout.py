"""The order of the stacking vector's tabular columns, which needs no data. The featuriser's kernels write them so."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from embedforest.features import overlap
from embedforest.features.cross_codes import CrossCodes, fading_of
from embedforest.features.derived.base import DerivedColumn, Plan
from embedforest.features.rows import Inputs


class TabularColumn(NamedTuple):
    role: Literal["number", "one_hot", "length", "overlap", "deviation", "counting", "linear", "derived", "fitted"]
    function: str  # as `inspect` names it
    raw_columns: Sequence[int]  # what it is made from, numbering fields, then numbers, then vectors
    part: int = 0  # the ID's rank, or which length, measure, counting feature or output
    cross: Sequence[int] = ()  # a counting feature's, as `cross_codes.py` writes it


def _derived(columns: Sequence[DerivedColumn]) -> Iterator[TabularColumn]:
    """A `fitted` column means something else in every training."""
    return (TabularColumn("derived" if each.lasting else "fitted", each.function, each.raw_columns) for each in columns)


@dataclass(frozen=True)
class Layout:
    inputs: Inputs
    n_grams: int
    n_outputs: int
    one_hots: Sequence[Sequence[int]]  # each a category and a rank in its vocabulary
    pairs: Sequence[Sequence[int]]  # the texts that are compared
    with_overlap: bool
    deviations: Sequence[Sequence[int]]  # each a category, a number, and the number that divides it or -1
    crosses: Sequence[Sequence[int]]  # see `cross_codes.py`
    features_a_cross: int  # a count, then rates, then the usual effect if the inputs count it
    n_linear: int
    derived: Plan

    @property
    def cross_codes(self) -> CrossCodes:
        return CrossCodes(len(self.inputs.fields), len(self.inputs.number_sources))

    def label_free(self) -> Iterator[TabularColumn]:
        inputs = self.inputs
        for number in range(len(inputs.number_sources)):
            yield TabularColumn("number", "", [len(inputs.fields) + number])
        yield from _derived(self.derived.label_free)
        for category, rank in self.one_hots:
            function = f"is_commonest_{rank}" if rank else "is_rare"
            yield TabularColumn("one_hot", function, [inputs.n_bags + category], rank)
        if self.with_overlap:
            for bag in range(inputs.n_bags):
                yield from (TabularColumn("length", name, [bag], k) for k, name in enumerate(overlap.LENGTHS))
            for pair in self.pairs:
                for k, name in enumerate(overlap.MEASURES):
                    yield TabularColumn("overlap", name.replace(" ", "_"), pair, k)
        for category, *numbers in self.deviations:
            raw_columns = [len(inputs.fields) + number for number in numbers if number >= 0]
            function = "ratio_deviation" if len(raw_columns) == 2 else "deviation"
            yield TabularColumn("deviation", function, [*raw_columns, inputs.n_bags + category])

    @property
    def _counting_functions(self) -> list[str]:
        if self.n_outputs == 1:
            return ["count", "rate", "usual_effect"][: self.features_a_cross]
        return ["count", *(f"rate_{k}" for k in range(1, self.features_a_cross))][: self.features_a_cross]

    def from_labels(self) -> Iterator[TabularColumn]:
        for cross in self.crosses:
            raw_columns, fading = self.cross_codes.raw_columns(cross), fading_of(cross).name
            for k, function in enumerate(self._counting_functions):
                yield TabularColumn("counting", f"{fading}_{function}" if fading else function, raw_columns, k, cross)
        yield from _derived(self.derived.by_fold)
        if self.n_outputs == 1:  # with a value for each class, scores would slow the trees down
            yield from _derived(self.derived.scores)
        yield from (TabularColumn("linear", "linear_score", [], k) for k in range(self.n_linear))

    @cached_property
    def columns(self) -> list[TabularColumn]:
        return [*self.label_free(), *self.from_labels()]
