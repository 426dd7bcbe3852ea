"""The models that a run reports, each with its weights fitted and its loss measured on validation rows."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

import numpy as np
import pyarrow as pa

from embedforest.datasets.parts import Part, first_parts, matrix_of, parts_of, weighted_labels_of
from embedforest.datasets.stage_outputs import BASELINE, EMBEDDINGS, Featurised
from embedforest.forests.engines import EMBEDDED, TABULAR
from embedforest.model.baseline import Baseline
from embedforest.model.model import Model
from embedforest.model.terms import ForestTerm, SegmentForests
from embedforest.model.terms.base import Batch
from embedforest.selection.blending import Judge, boosted_mixes, fit_blend, mean_mixes
from embedforest.selection.leaf_layer import fit_leaf_layer, forward_scores
from embedforest.selection.scoring import raw_scores, stack_bin_indices
from embedforest.selection.trained import LINEAR, Assembler, Source, Trained
from embedforest.tasks.target import Target
from embedforest.trees import Forest

ABLATION = "forest_without_embeddings"
FUZZY, HARDENED = "fuzzy", "hardened"  # what the third step leaves
MAX_VALUES = 200_000  # validation rows x outputs that weights are fitted and models are chosen on
EVEN_ROWS = (100, 1_000, 10_000, 100_000)  # tried as the size of a segment whose own model weighs a half

Kind = TypeVar("Kind", bound=Model | Baseline, covariant=True)


@dataclass(frozen=True, eq=False)
class Candidate(Generic[Kind]):
    scorer: Kind
    raw: np.ndarray  # its scores on the validation rows
    losses: np.ndarray  # each unit's part of the validation loss: see `Blend`
    weights: dict[str, float] = field(default_factory=dict)  # for the report
    sources: dict[Source, float] = field(default_factory=dict)  # with `bias`, what `Assembler.model` makes it from
    bias: float = 0.0
    own_weights: dict[str, float] = field(default_factory=dict)  # by segment
    curves: list[str] = field(default_factory=list)  # the learning curves of what was trained for it; a blend has none
    hardened: "Candidate[Model] | None" = None  # of a fuzzy forest

    @property
    def valid_loss(self) -> float:
        return float(self.losses.sum())


def two_step_name(engine: str) -> str:
    return f"two_step_{engine}"


def valid_sample(featurised: Featurised, target: Target) -> list[Part]:
    return first_parts(parts_of(featurised, "valid"), MAX_VALUES // target.n_outputs)


class Candidates:
    """Holds a sample of the validation rows, of a size that doesn't depend on the log's."""

    def __init__(self, trained: Trained, forest_rows: str, servable: bool = True) -> None:
        self.trained, self.parts = trained, Assembler(trained, servable)
        self.blend_sets = forest_rows == "held_out"  # the paper's model is the embedding trees alone
        self.target = self.parts.target
        self.rows = pa.concat_tables(part.read() for part in valid_sample(trained.featurised, self.target))
        self.labelled = weighted_labels_of(self.rows)
        self.times = self.rows["time"].to_numpy() if trained.prepared.by_time else None
        self.judge = Judge(self.target, self.labelled, self.times)

    def baseline(self) -> Candidate[Baseline]:
        """Calibrated like every other model."""
        scores = raw_scores([self.parts.baseline], self.rows)
        blend = fit_blend(self.judge, scores, mean_mixes(1))
        slope = blend.weights.item()
        scaled = self.parts.baseline.scaled(slope, blend.bias)
        curve = BASELINE if BASELINE in self.trained.network.curves else EMBEDDINGS
        return Candidate(scaled, blend.of(scores), blend.losses, {BASELINE: slope}, curves=[curve])

    def _fitted(self, mixed: Sequence[list[Source]], curves: Sequence[str] = ()) -> list[Candidate[Model]]:
        """For each list, one source calibrated, or the tabular trees, embedding trees and linear score blended."""
        distinct = list(dict.fromkeys(source for sources in mixed for source in sources))
        scores = dict(zip(distinct, raw_scores([self.parts.model({s: 1}) for s in distinct], self.rows), strict=True))
        fitted = []
        for sources in mixed:
            own = [scores[source] for source in sources]
            blend = fit_blend(self.judge, own, boosted_mixes() if len(own) > 1 else mean_mixes(1))
            by_source = dict(zip(sources, blend.weights.tolist(), strict=True))
            weights = {source.name: weight for source, weight in by_source.items()}
            model = self.parts.model(by_source, blend.bias)
            fitted.append(
                Candidate(model, blend.of(own), blend.losses, weights, by_source, blend.bias, curves=[*curves])
            )
        return fitted

    def without_embeddings(self, with_linear: bool) -> dict[str, Candidate[Model]]:
        """The linear score, each of `Trained.terms` and the first engine's tabular trees, where the run has them."""
        names = [LINEAR] if with_linear and self.parts.featuriser.n_linear else []
        found = {name: self._fitted([[Source(name)]])[0] for name in [*names, *self.trained.terms]}
        if engine := next((engine for engine, sets in self.parts.forests.items() if TABULAR in sets), None):
            (found[ABLATION],) = self._fitted([[Source(TABULAR, engine)]], [f"{engine}_{TABULAR}"])
        return found

    def two_step(self, engine: str, shares: Sequence[float] = (1.0,)) -> list[Candidate[Model]]:
        """The engine's model with each of these shares of its trees."""
        sets = [trees for trees in (TABULAR, EMBEDDED) if trees in self.parts.forests[engine]]
        curves = [EMBEDDINGS, *(f"{engine}_{trees}" for trees in sets)]
        if self.blend_sets and len(sets) == 2:
            mixed = [[*(Source(trees, engine, share) for trees in sets), Source(LINEAR)] for share in shares]
            return self._fitted(mixed, curves)
        return self._fitted([[Source(sets[-1], engine, share)] for share in shares], curves)

    def flattery(self, fitted: Candidate[Model]) -> np.ndarray:
        """The gap between its cross-fitted and in-sample losses, which any model that keeps its weights inherits."""
        return fitted.losses - self.judge.losses(fitted.raw)

    def built_on(self, start: Candidate[Model], model: Model, raw: np.ndarray) -> Candidate[Model]:
        """A model that keeps the blend weights of `start`."""
        if level := self.judge.level(raw):
            model, raw = model.scaled(1, level), raw + level
        return Candidate(model, raw, self.judge.losses(raw) + self.flattery(start), start.weights)

    def three_step(self, engine: str, start: Candidate[Model]) -> dict[str, Candidate[Model]]:
        """The third step's models, if it ran. One that does no better than its start here is replaced by that start."""
        found, stage = {}, self.trained.refined.get(engine)
        for kind, improved in stage.improved.items() if stage else ():
            best = start
            if improved:
                model = self.parts.refined(start.scorer, engine, kind)
                refined = self.built_on(start, model, *raw_scores([model], self.rows))
                best = min(start, refined, key=lambda each: each.valid_loss)
            found[kind] = replace(best, curves=[f"refine_{engine}"])
        if HARDENED in found:
            found[FUZZY] = replace(found[FUZZY], hardened=found[HARDENED])
        names = {FUZZY: f"three_step_{engine}", HARDENED: f"three_step_{engine}_hardened"}
        return {names[kind]: candidate for kind, candidate in found.items()}

    def leaf_linear(self, start: Candidate[Model]) -> Candidate[Model]:
        model = start.scorer
        assert isinstance(model.forest, Forest)
        stack = stack_bin_indices(model, self.rows)
        forest, raw = fit_leaf_layer(self.target, model.forest, stack, start.raw, self.labelled)
        layered = self.built_on(start, model.with_forest(forest), raw)
        if self.times is None:
            return layered
        later = forward_scores(self.target, model.forest, stack, start.raw, self.labelled, self.times)
        return replace(layered, losses=self.judge.losses(later) + self.flattery(start))

    def segment_mix(self, start: Candidate[Model], column: str) -> Candidate[Model]:
        """A segment of n rows weighs its own model by n / (n + k), with the k that does best on validation rows."""
        assert self.trained.segments is not None
        own, zero = self.trained.segments.forests(), np.zeros(self.target.n_outputs)
        model, stack = start.scorer, stack_bin_indices(start.scorer, self.rows)
        widened = {
            name: ForestTerm(Forest.combine([(forest, 1.0, 0)], model.n_stack_columns, zero))
            for name, (_, forest) in own.items()
        }
        ids, linear = matrix_of(self.rows, "ids", np.int32), matrix_of(self.rows, "linear", np.float32)
        batch = Batch(model.featuriser, {column: self.rows["segment"]}, ids, stack, linear, linear[:, :0])

        def mixed(k: int) -> Candidate[Model]:
            weights = {name: rows / (rows + k) for name, (rows, _) in own.items()}
            term = SegmentForests(column, {name: trees.scaled(weights[name]) for name, trees in widened.items()})
            mix = self.built_on(start, replace(model, terms=(*model.terms, term)), start.raw + term.score(batch))
            return replace(mix, own_weights=weights)

        return min(map(mixed, EVEN_ROWS), key=lambda each: each.valid_loss)

    def blend(self, members: Mapping[str, Candidate[Model]]) -> Candidate[Model]:
        """A weighted mean of raw scores. Trees that several members share are served once."""
        scores = [member.raw for member in members.values()]
        blend = fit_blend(self.judge, scores, mean_mixes(len(scores)))
        sources, bias, losses = defaultdict[Source, float](float), blend.bias, blend.losses
        for member, weight in zip(members.values(), blend.weights.tolist(), strict=True):
            bias += weight * member.bias
            losses = losses + weight * self.flattery(member)
            for source, own_weight in member.sources.items():
                sources[source] += weight * own_weight
        weights = dict(zip(members, blend.weights.tolist(), strict=True))
        return Candidate(self.parts.model(sources, bias), blend.of(scores), losses, weights)
