"""Stage 7: blend each engine's trees, choose the served model on validation rows, and report on test rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from threadpoolctl import threadpool_limits

from embedforest.errors import InputError
from embedforest.reporting.progress import Report, say
from embedforest.serving.baseline import Baseline
from embedforest.serving.latency import measure_latency
from embedforest.serving.model import Model, Scorer
from embedforest.spec import Serving
from embedforest.stages.embed import scale_of
from embedforest.stages.featurise import encoded_of
from embedforest.stages.fit_features import BLOCK_ROWS, featuriser_of
from embedforest.stages.forest import PLAIN, STACK, forests_of
from embedforest.stages.network import BASELINE, EMBEDDINGS, network_of
from embedforest.stages.parts import Part, matrix_of, parts_of, truth_of
from embedforest.stages.prepare import target_of
from embedforest.stages.run import Run, Stage
from embedforest.tables.columns import decoded
from embedforest.tasks import metrics
from embedforest.tasks.blending import Blend, fit_blend
from embedforest.tasks.metrics import Truth
from embedforest.trees import Forest

ABLATION, LINEAR = "forest_without_embeddings", "linear"
TREE_SHARES = (0.0, 0.03, 0.06, 0.12, 0.25, 0.5, 0.75, 1.0)  # the cuts of the forest that a latency budget picks from
MAX_SEGMENTS = 50


@dataclass(frozen=True)
class Trained:
    prepared: Stage
    features: Stage
    featurised: Stage
    network: Stage
    embedded: Stage
    forests: dict[str, Stage]  # by engine


class Source(NamedTuple):
    """One score that models are blended from: the baseline's, the linear score, or a share of a set of trees."""

    trees: str
    engine: str = ""
    share: float = 1.0


class Candidate(NamedTuple):
    sources: list[Source]
    blend: Blend
    scorer: Scorer
    latency: dict[str, float]


class Scored(NamedTuple):
    scores: dict[Source, np.ndarray]
    truth: Truth
    segments: pa.ChunkedArray | None

    def of(self, candidate: Candidate) -> np.ndarray:
        return candidate.blend.of([self.scores[source] for source in candidate.sources])


def _cut(forest: Forest, share: float) -> Forest:
    return forest.head(round(share * forest.n_trees / forest.n_outputs) * forest.n_outputs)


def _baseline(trained: Trained, serving: bool) -> Baseline:
    featuriser = featuriser_of(trained.features)
    featuriser = featuriser.for_serving() if serving else featuriser
    return Baseline(target_of(trained.prepared), featuriser, *network_of(trained.network, BASELINE))


def _score_part(trained: Trained, sources: Sequence[Source], parts: tuple[Part, Part]) -> tuple[list[Any], pa.Table]:
    plain, stack = (part.read() for part in parts)
    inputs = {
        PLAIN: (matrix_of(plain, "codes", np.uint8), matrix_of(plain, "linear", np.float32)),
        STACK: (matrix_of(stack, "codes", np.uint8), matrix_of(stack, "offset", np.float32)),
    }
    forests = {engine: forests_of(stage) for engine, stage in trained.forests.items()}

    def score(source: Source) -> np.ndarray:
        if source.trees == BASELINE:
            baseline = _baseline(trained, serving=False)
            blocks = (plain.slice(at, BLOCK_ROWS) for at in range(0, plain.num_rows, BLOCK_ROWS))
            return np.concatenate([baseline.score_encoded(encoded_of(baseline.featuriser, each)) for each in blocks])
        if source.trees == LINEAR:
            return inputs[PLAIN][1]
        codes, offset = inputs[source.trees]
        return _cut(forests[source.engine][source.trees], source.share).predict_codes(codes) + offset

    sides = plain.select([name for name in ("label", "weight", "group", "segment") if name in plain.column_names])
    return [score(source).astype(np.float32) for source in sources], sides


def _score(run: Run, trained: Trained, split: str, sources: list[Source], report: Report) -> Scored:
    jobs = list(zip(parts_of(trained.featurised, split), parts_of(trained.embedded, split), strict=True))
    rows = [part.rows for part, _ in jobs]
    scores, sides = zip(
        *run.map(f"score {split}", partial(_score_part, trained, sources), jobs, rows, report), strict=True
    )
    by_source = {source: np.concatenate([part[k] for part in scores]) for k, source in enumerate(sources)}
    segments = pa.concat_tables(sides)["segment"] if run.pipeline.data.segment else None
    return Scored(by_source, truth_of(*sides), segments)


class _Builder:
    """Makes the scorer for a list of sources, with blend weights from the validation rows."""

    def __init__(self, trained: Trained, valid: Scored, sample: pa.Table) -> None:
        self.valid, self.sample = valid, sample
        self.baseline = _baseline(trained, serving=True)
        self.forests = {engine: forests_of(stage) for engine, stage in trained.forests.items()}
        self.embedding, self.scale = network_of(trained.network, EMBEDDINGS)[0], scale_of(trained.embedded)

    def candidate(self, sources: list[Source]) -> Candidate:
        blend = fit_blend(self.baseline.target, [self.valid.scores[source] for source in sources], self.valid.truth)
        scorer = self.baseline if sources[0].trees == BASELINE else self._model(sources, blend)
        return Candidate(sources, blend, scorer, measure_latency(scorer, self.sample))

    def _model(self, sources: list[Source], blend: Blend) -> Model:
        target, featuriser = self.baseline.target, self.baseline.featuriser
        weights = {source: float(weight) for source, weight in zip(sources, blend.weights, strict=True) if weight}
        parts = [
            (_cut(self.forests[s.engine][s.trees], s.share), weight, 0) for s, weight in weights.items() if s.engine
        ]
        stack_weight = sum(weight for source, weight in weights.items() if source.trees == STACK)
        head_weight = float(stack_weight * bool(len(self.embedding.head_bias)))
        scale = self.scale if stack_weight else self.scale[:, :0].copy()
        forest = Forest.combine(parts, featuriser.n_columns + scale.shape[1], np.full(target.n_outputs, blend.bias))
        embedding = self.embedding if stack_weight else None
        return Model(
            target, featuriser, embedding, scale, forest, float(sum(weights.values()) - head_weight), head_weight
        )


def _n_trees(candidate: Candidate) -> int:
    return candidate.scorer.forest.n_trees if isinstance(candidate.scorer, Model) else 0


def _within_limits(settings: Serving, cuts: list[Candidate], baseline: Candidate) -> Candidate:
    """The whole forest, unless a setting asks for a smaller cut of it."""
    if settings.budget_us is not None:
        fastest = min(cut.latency["one_row_p50_us"] for cut in cuts)
        cuts = [cut for cut in cuts if cut.latency["one_row_p50_us"] <= settings.budget_us]
        if not cuts:
            raise InputError(
                f"serving.budget_us is {settings.budget_us:g}, but a row takes {fastest:.1f} µs even without trees. "
                "Raise it, or use fewer features, and run again: the finished stages are reused."
            )
    if settings.match_network:
        for cut in cuts:
            if cut.blend.valid_loss <= baseline.blend.valid_loss:
                return cut
        say("No cut of the forest matches the network on the validation rows, so it keeps its trees.")
    return cuts[-1]


def _entry(candidate: Candidate, baseline: Candidate, test: Scored) -> dict[str, Any]:
    target, raw = candidate.scorer.target, test.of(candidate)
    losses = [metrics.group_losses(target, scores, test.truth)[0] for scores in (raw, test.of(baseline))]
    relative, interval = metrics.relative_loss(*losses)

    def figures(rows: np.ndarray | slice) -> dict[str, float]:
        truth = test.truth.take(rows)
        return {"loss": metrics.loss(target, raw[rows], truth), **metrics.task_metrics(target, raw[rows], truth)}

    entry: dict[str, Any] = figures(slice(None)) | {"relative_loss": relative, "relative_loss_interval": interval}
    entry |= {"valid_loss": candidate.blend.valid_loss, "trees": _n_trees(candidate), "latency": candidate.latency}
    entry["weights"] = dict(zip((s.trees for s in candidate.sources), candidate.blend.weights.tolist(), strict=True))
    if test.segments is not None:
        named = decoded(test.segments).dictionary_encode()
        numbers = named.indices.to_numpy()
        sizes = np.bincount(numbers)
        largest = np.argsort(-sizes, kind="stable")[:MAX_SEGMENTS]
        entry["segments"] = {
            named.dictionary[k].as_py(): {"rows": int(sizes[k])} | figures(numbers == k) for k in largest
        }
    return entry


def evaluate(run: Run, trained: Trained, sample: pa.Table, report: Report) -> tuple[Model, dict[str, Any]]:
    """The served model, and the report's part about models. Latency is timed on `sample`, which holds raw rows."""
    first_engine, first_stage = next(iter(trained.forests.items()))
    has_plain = PLAIN in first_stage.manifest["curves"]
    blended = has_plain and run.pipeline.forest.rows == "held_out"

    def cut_sources(engine: str, share: float) -> list[Source]:
        stack = Source(STACK, engine, share)
        return [Source(PLAIN, engine, share), stack, Source(LINEAR)] if blended else [stack]

    cuts = {engine: [cut_sources(engine, share) for share in TREE_SHARES] for engine in trained.forests}
    others = {BASELINE: [Source(BASELINE)]} | ({ABLATION: [Source(PLAIN, first_engine)]} if has_plain else {})
    every = [*others.values(), *(cut for engine in cuts.values() for cut in engine)]
    sources = list(dict.fromkeys(source for each in every for source in each))
    valid, test = (_score(run, trained, split, sources, report) for split in ("valid", "test"))

    builder = _Builder(trained, valid, sample)
    with threadpool_limits(1):
        models = {name: builder.candidate(each) for name, each in others.items()}
        curves = {f"two_step_{engine}": [builder.candidate(cut) for cut in cuts[engine]] for engine in cuts}
    models |= {name: _within_limits(run.pipeline.serving, curve, models[BASELINE]) for name, curve in curves.items()}
    served = min(curves, key=lambda name: models[name].blend.valid_loss)
    model = models[served].scorer
    assert isinstance(model, Model)
    by_trees = [
        {
            "model": name,
            "trees": _n_trees(cut),
            "valid_loss": cut.blend.valid_loss,
            "loss": metrics.loss(model.target, test.of(cut), test.truth),
            "one_row_p50_us": cut.latency["one_row_p50_us"],
            "batch_us": cut.latency["batch_us"],
        }
        for name, curve in curves.items()
        for cut in curve
    ]
    entries = {name: _entry(candidate, models[BASELINE], test) for name, candidate in models.items()}
    return model, {"served": served, "models": entries, "loss_by_trees": by_trees}
