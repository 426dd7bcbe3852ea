"""Mixing the factorisation machine into finished models, with weights fitted on validation rows.

A model's score S is mixed with the machine's whole score, and with S plus the machine's products of vectors. The last
suits a log in which the trees learned what the machine can't, such as texts, and missed the interactions.

With training-only columns, a share of the predicted placement is added last: see `stages/factors.py`.
"""

from dataclasses import replace

import numpy as np

from embedforest.datasets.parts import matrix_of
from embedforest.datasets.stage_outputs import FACTORS
from embedforest.model.model import Model
from embedforest.selection.blending import MIN_WEIGHT, SLOPES, fit_blend, fit_slopes, mean_mixes
from embedforest.selection.candidates import Candidate, Candidates

PRODUCTS, PLACEMENT = "factor_products", "placement"


class FactorMixer:
    def __init__(self, candidates: Candidates) -> None:
        self._candidates, factors = candidates, candidates.trained.factors
        self._term = term = factors.term() if factors else None
        self._mixed: dict[Candidate[Model], Candidate[Model]] = {}
        self.alone: dict[str, Candidate[Model]] = {}  # the machine by itself, if the run has one
        rows = matrix_of(candidates.rows, "ids", np.int32), matrix_of(candidates.rows, "bin_indices", np.uint8)
        self._placement = placement = candidates.trained.placement.term() if candidates.trained.placement else None
        if placement:
            self._placed = placement.score_encoded(*rows)
        if term:
            self._whole, self._products = term.score_encoded(*rows), term.weighted(0, 1).score_encoded(*rows)
            blend = fit_blend(candidates.judge, [self._whole], mean_mixes(1))
            empty, slope = candidates.parts.model({}, blend.bias), blend.weights.item()
            model = replace(empty, terms=(*empty.terms, term.scaled(slope)))
            alone = Candidate(model, blend.of([self._whole]), blend.losses, {FACTORS: slope}, curves=[FACTORS])
            self.alone = {FACTORS: alone}

    def leave_out(self) -> None:
        """From now on, models stay as they are."""
        self._term, self._placement, self._mixed = None, None, {}

    def __call__(self, start: Candidate[Model]) -> Candidate[Model]:
        """The mix, or `start` if that is no worse."""
        if start not in self._mixed:
            mixed = self._with_placement(self._mix(start))
            self._mixed[start] = replace(mixed, hardened=self(start.hardened)) if start.hardened else mixed
        return self._mixed[start]

    def _mix(self, start: Candidate[Model]) -> Candidate[Model]:
        if not (term := self._term):
            return start
        candidates, scores = self._candidates, [start.raw, start.raw + self._products, self._whole]
        blend = fit_blend(candidates.judge, scores, mean_mixes(len(scores)))
        plain, added, whole = blend.weights.tolist()
        own, losses = plain + added, blend.losses + (plain + added) * candidates.flattery(start)
        if whole + added * bool(len(term.pairs)) < MIN_WEIGHT or losses.sum() >= start.valid_loss:
            return start
        model = start.scorer.scaled(own, blend.bias) if own else candidates.parts.model({}, blend.bias)
        model = replace(model, terms=(*model.terms, term.weighted(whole, whole + added)))
        weights = {name: own * weight for name, weight in start.weights.items()} | {FACTORS: whole, PRODUCTS: added}
        curves = [*start.curves, FACTORS] if start.curves else []
        return replace(start, scorer=model, raw=blend.of(scores), losses=losses, weights=weights, curves=curves)

    def _with_placement(self, start: Candidate[Model]) -> Candidate[Model]:
        """Its weight is never negative, which keeps a monotone score so."""
        if not self._placement:
            return start
        candidates, scores = self._candidates, np.array([start.raw, self._placed], np.float64)
        slope, weight, bias = fit_slopes(candidates.target, scores, candidates.labelled, [SLOPES, (0, 4)]).tolist()
        if weight < MIN_WEIGHT:
            return start
        model, raw = start.scorer.scaled(slope, bias), slope * start.raw + weight * self._placed + bias
        return replace(
            start,
            scorer=replace(model, terms=(*model.terms, self._placement.scaled(weight))),
            raw=raw,
            losses=candidates.judge.losses(raw) + candidates.flattery(start),
            weights={name: slope * each for name, each in start.weights.items()} | {PLACEMENT: weight},
        )
