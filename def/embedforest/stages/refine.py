"""The third step: train each engine's two-step model further, with its splits made fuzzy (section 5.3)."""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from embedforest import spec
from embedforest.datasets.featurised import example_readers, own_parts
from embedforest.datasets.parts import parts_of, rank_shard, total_rows, weighted_labels_of
from embedforest.datasets.stage_outputs import (
    Refined,
)
from embedforest.forests.engines import EMBEDDED, TABULAR
from embedforest.model.model import Model
from embedforest.runtime.run import Run
from embedforest.runtime.stage import RowCount, Stage, Workspace, scratch
from embedforest.runtime.worker_group import WorkerGroup
from embedforest.selection.candidates import FUZZY, HARDENED, Candidates, valid_sample
from embedforest.selection.scoring import first_rows, raw_scores, stack_bin_indices
from embedforest.selection.trained import Assembler, Source, Trained, write_refined
from embedforest.tasks.levels import StoppingLoss

SCALE_ROWS = 20_000  # training rows from which the columns' scales are measured


def _phases(forest_rows: str, start: Model, sources: dict[Source, float]) -> list[tuple[tuple[str, ...], bool]]:
    """The kinds of row that each phase trains on, and whether the embeddings learn from them.

    Embeddings have memorised their own rows, so they go on with the held-out ones. Before that, a model that rests
    mainly on tabular trees trains its forest on every row, as those trees were.
    """
    if forest_rows == "all" or start.embedding is None:
        return [(("fit", "held_out"), start.embedding is not None)]
    weights = {source.name: weight for source, weight in sources.items()}
    on_tabular = weights.get(TABULAR, 0) > weights[EMBEDDED] and start.n_trees > 0
    last = ("held_out",), True
    return [(("fit", "held_out"), False), last] if on_tabular else [last]


@dataclass(frozen=True)
class Refine(Stage[Refined]):
    settings: spec.Refine
    engine: str
    forest_rows: str
    seed: int
    trained: Trained
    workers: int = field(default=1, compare=False)
    gpu: bool = field(default=False, compare=False)

    def _train(self, sources: dict[Source, float], bias: float, folder: str, worker_group: WorkerGroup) -> Refined:
        from embedforest.network.fuzzy_model import bin_frequencies, with_fixed_score
        from embedforest.network.refining import Phase, RefineJob, refine

        start, featurised = Assembler(self.trained, servable=False).model(sources, bias), self.trained.featurised
        kinds = [FUZZY, HARDENED] if self.settings.harden else [FUZZY]
        if start.embedding is None and not len(start.forest.nodes.splits()[0]):
            return Refined(rows_used={}, improved=dict.fromkeys(kinds, False), curve=[])
        valid = [
            part.read()
            for part in rank_shard(valid_sample(featurised, start.target), worker_group.rank, worker_group.size)
        ]

        stopping = StoppingLoss(
            start.target, weighted_labels_of(*valid), worker_group.sum, self.trained.prepared.by_time
        )

        def loss(model: Model) -> float:
            none = np.empty((0, model.target.n_outputs), np.float32)
            return stopping(np.concatenate([none, *(raw_scores([model], rows)[0] for rows in valid)]))

        def phase(roles: tuple[str, ...], embeddings: bool) -> Phase:
            parts = parts_of(featurised, *roles)
            readers = example_readers(start.featuriser, own_parts(parts, worker_group, "The third step"))
            return Phase([partial(with_fixed_score, start, read) for read in readers], total_rows(parts), embeddings)

        job = RefineJob(
            name=f"refine_{self.engine}",
            settings=self.settings,
            start=start,
            counts=bin_frequencies(stack_bin_indices(start, first_rows(featurised, "fit", SCALE_ROWS))),
            phases=[phase(*plan) for plan in _phases(self.forest_rows, start, sources)],
            loss=loss,
            mean_weight=self.trained.prepared.mean_weight,
            gpu=self.gpu,
            seed=self.seed,
            checkpoint=scratch(folder, "refine.pt"),
        )
        fuzzy, hardened, curve = refine(job, worker_group)
        models = {FUZZY: fuzzy, HARDENED: hardened}
        for kind, model in models.items():
            if model is not None and worker_group.rank == 0:
                write_refined(folder, kind, model)
        available = featurised.rows_used["train"].used
        used = {f"phase_{n}": RowCount(each.global_rows, available) for n, each in enumerate(job.phases, 1)}
        return Refined(rows_used=used, improved={kind: models[kind] is not None for kind in kinds}, curve=curve)

    def work(self, workspace: Workspace) -> Refined:
        (start,) = Candidates(self.trained, self.forest_rows, servable=False).two_step(self.engine)
        train = partial(self._train, start.sources, start.bias, workspace.folder)
        return workspace.worker_group(train, self.workers, torch=True, gpu=self.gpu)


def refine_forests(run: Run, trained: Trained) -> dict[str, Refined]:
    """A stage for each engine that `refine` names. Each reads only its own engine, so adding another redoes none."""
    pipeline, network, refined = run.pipeline, run.pipeline.network, {}
    settings = pipeline.refine.model_copy(update={"engine": []})
    for engine, forests in trained.forests.items():
        if settings.enabled and engine in (pipeline.refine.engine or trained.forests):
            own = replace(trained, forests={engine: forests}, terms={})
            stage = Refine(settings, engine, pipeline.forest.rows, pipeline.seed, own, network.workers, network.gpu)
            refined[engine] = stage.run(run, f"refine_{engine}")
    return refined
