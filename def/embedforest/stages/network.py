"""Stage 4: train Deep Crossing, once for the embeddings and once, on every training row, as the baseline."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from embedforest import spec
from embedforest.datasets.featurised import example_readers, own_parts
from embedforest.datasets.parts import (
    Part,
    matrix_of,
    parts_of,
    rank_shard,
    stopping_parts,
    total_rows,
)
from embedforest.datasets.stage_outputs import (
    BASELINE,
    EMBEDDINGS,
    Featurised,
    FittedFeatures,
    Networks,
    Prepared,
    write_network,
)
from embedforest.features.embedding import Embedding
from embedforest.network.layout import plan_embedding
from embedforest.runtime.checkpoint import Checkpoint
from embedforest.runtime.run import Run
from embedforest.runtime.stage import RowCount, Stage, Workspace, scratch
from embedforest.runtime.worker_group import WorkerGroup


def layout_of(settings: spec.Network, features: FittedFeatures, featurised: Featurised) -> Embedding:
    sample = matrix_of(parts_of(featurised, "fit", "held_out")[0].read(), "bin_indices", np.uint8)
    return plan_embedding(settings, features.schema().layout, features.vocabulary_sizes, sample)


def without_columns(layout: Embedding, columns: list[int]) -> Embedding:
    """With the dense inputs of these tabular columns always 0, since what a network makes of them isn't monotone."""
    hidden = np.isin(layout.dense_columns, columns)[:, None]
    return layout._replace(dense_values=np.where(hidden, np.float32(0), layout.dense_values))


@dataclass(frozen=True)
class TrainNetworks(Stage[Networks]):
    settings: spec.Network
    seed: int
    with_baseline: bool  # or else the embeddings' network is the baseline too
    prepared: Prepared
    features: FittedFeatures
    featurised: Featurised
    start: Networks | None  # networks to carry on from
    frozen: bool  # `start` is kept as it is

    def _parts(self) -> dict[str, list[Part]]:
        baseline = {BASELINE: parts_of(self.featurised, "fit", "held_out")} if self.with_baseline else {}
        return {EMBEDDINGS: parts_of(self.featurised, "fit")} | baseline

    def _train(self, folder: str, worker_group: WorkerGroup) -> dict[str, list[float]]:
        from embedforest.network.loop import NetworkJob, fit_network
        from embedforest.network.resuming import resume_network

        featuriser, layout = self.features.schema(), layout_of(self.settings, self.features, self.featurised)
        stopping = rank_shard(stopping_parts(self.featurised), worker_group.rank, worker_group.size)
        valid, monotone = example_readers(featuriser, stopping), list(featuriser.inputs.monotone_numbers)

        def fit(name: str, parts: list[Part]) -> list[float]:
            job = NetworkJob(
                name=name,
                settings=self.settings,
                target=self.prepared.target,
                layout=without_columns(layout, monotone) if name == EMBEDDINGS else layout,
                featuriser=featuriser,
                stop_on_head=name == EMBEDDINGS,
                train=example_readers(featuriser, own_parts(parts, worker_group, "The network")),
                valid=valid,
                global_rows=total_rows(parts),
                mean_weight=self.prepared.mean_weight,
                seed=self.seed,
                checkpoint=scratch(folder, f"{name}.pt"),
            )
            if self.start:
                model, curve = resume_network(job, worker_group, *self.start.layers(name), self.frozen)
            else:
                model, curve = fit_network(job, worker_group)
            if worker_group.rank == 0:
                write_network(folder, name, *model.export())
            return curve

        return {
            name: Checkpoint[list[float]](scratch(folder, name), worker_group).once(partial(fit, name, parts))
            for name, parts in self._parts().items()
        }

    def work(self, workspace: Workspace) -> Networks:
        train, available = partial(self._train, workspace.folder), sum(self.prepared.part_rows["train"])
        curves = workspace.worker_group(train, self.settings.workers, torch=True, gpu=self.settings.gpu)
        used = {name: RowCount(0 if self.frozen else total_rows(own), available) for name, own in self._parts().items()}
        return Networks(rows_used=used, curves=curves)


def train_network(
    run: Run, prepared: Prepared, features: FittedFeatures, featurised: Featurised, start: Networks | None = None
) -> Networks:
    settings, frozen = run.pipeline.network, start is not None and run.pipeline.retrain.network == "keep"
    with_baseline = run.pipeline.forest.rows == "held_out" or settings.head or bool(prepared.inputs.monotone)
    stage = TrainNetworks(settings, run.pipeline.seed, with_baseline, prepared, features, featurised, start, frozen)
    return stage.run(run, "network")
