"""The terms that a model's raw score is the sum of. A new one is a subclass of `Term`, listed in `TERMS`."""

from embedforest.model.terms.base import Term
from embedforest.model.terms.factors import FactorTerm
from embedforest.model.terms.forest import ForestTerm
from embedforest.model.terms.head import HeadTerm
from embedforest.model.terms.linear import LinearTerm
from embedforest.model.terms.segments import SegmentForests

TERMS: list[type[Term]] = [
    LinearTerm,
    HeadTerm,
    ForestTerm,
    SegmentForests,
    FactorTerm,
]
