"""Stage 4: train Deep Crossing, once for the embeddings and once, on every training row, as the baseline."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from embedforest import spec, storage
from embedforest.datasets.parts import (
    Part,
    matrix_of,
    parts_of,
    rank_shard,
    stopping_parts,
    total_rows,
    weighted_labels_of,
)
from embedforest.errors import InputError
from embedforest.features.embedding import Embedding
from embedforest.features.featuriser import Featuriser
from embedforest.model.baseline import DeepLayers
from embedforest.network.batches import Examples
from embedforest.network.layout import plan_embedding
from embedforest.runtime.checkpoint import Checkpoint
from embedforest.runtime.progress import Progress
from embedforest.runtime.run import Manifest, Run, Stage, scratch
from embedforest.runtime.worker_group import WorkerGroup
from embedforest.stages.featurise import encoded_of
from embedforest.stages.fit_features import schema_of
from embedforest.stages.prepare import target_of

EMBEDDINGS, BASELINE = "embeddings", "deep_crossing"
LAYER_PARTS = ("weights", "biases")
CACHED_ROWS = 250_000  # a worker with no more rows than this keeps them in memory between epochs


def example_readers(featuriser: Featuriser, parts: Sequence[Part]) -> list[Callable[[], Examples]]:
    def read(part: Part) -> Examples:
        table = part.read()
        return Examples(encoded_of(featuriser, table), weighted_labels_of(table))

    readers = [partial(read, part) for part in parts]
    return [cache(reader) if total_rows(parts) <= CACHED_ROWS else reader for reader in readers]


def layout_of(settings: spec.Network, features: Stage, featurised: Stage) -> Embedding:
    sample = matrix_of(parts_of(featurised, "fit", "held_out")[0].read(), "bin_indices", np.uint8)
    return plan_embedding(settings, schema_of(features), features.manifest["vocabulary_sizes"], sample)


def write_network(folder: str, name: str, layer: Embedding, deep: DeepLayers) -> None:
    numbered = {f"{kind}_{n}": array for kind in LAYER_PARTS for n, array in enumerate(getattr(deep, kind))}
    storage.write_arrays(f"{folder}/{name}.npz", layer._asdict() | numbered | {"gate": deep.gate})


def _train(
    pipeline: spec.Pipeline,
    prepared: Stage,
    features: Stage,
    featurised: Stage,
    start: Stage | None,
    folder: str,
    worker_group: WorkerGroup,
) -> Manifest:
    from embedforest.network.loop import NetworkJob, fit_network
    from embedforest.network.resuming import resume_network

    settings, featuriser, everything = pipeline.network, schema_of(features), parts_of(featurised, "fit", "held_out")
    plans = {EMBEDDINGS: parts_of(featurised, "fit")}
    if pipeline.forest.rows == "held_out" or settings.head:
        plans[BASELINE] = everything
    layout = layout_of(settings, features, featurised)
    valid = example_readers(featuriser, rank_shard(stopping_parts(featurised), worker_group.rank, worker_group.size))

    def fit(name: str, parts: list[Part]) -> list[float]:
        own = rank_shard(parts, worker_group.rank, worker_group.size)
        if not all(worker_group.gather(bool(own))):
            raise InputError(
                f"The network has {total_rows(parts)} rows, too few (or too few groups) for {worker_group.size} "
                f"worker(s)."
            )
        job = NetworkJob(
            name=name,
            settings=settings,
            target=target_of(prepared),
            layout=layout,
            featuriser=featuriser,
            stop_on_head=name == EMBEDDINGS,
            train=example_readers(featuriser, own),
            valid=valid,
            global_rows=total_rows(parts),
            mean_weight=prepared.manifest["totals"][0] / total_rows(everything),
            seed=pipeline.seed,
            checkpoint=scratch(folder, f"{name}.pt"),
        )
        if start:
            model, curve = resume_network(job, worker_group, *network_of(start, name), start.manifest["frozen"])
        else:
            model, curve = fit_network(job, worker_group)
        if worker_group.rank == 0:
            write_network(folder, name, *model.export())
        return curve

    return {
        "curves": {
            name: Checkpoint[Any](scratch(folder, name), worker_group).once(partial(fit, name, plans[name]))
            for name in plans
        }
    }


def train_network(run: Run, prepared: Stage, features: Stage, featurised: Stage, start: Stage | None = None) -> Stage:
    """`start` holds networks to carry on from, in this stage's own format."""
    pipeline, settings = run.pipeline, run.pipeline.network

    def work(folder: str, progress: Progress) -> Manifest:
        train = partial(_train, pipeline, prepared, features, featurised, start, folder)
        return run.worker_group(train, settings.workers, progress, torch=True, gpu=settings.gpu)

    return run.stage("network", [featurised, start, settings.model_dump(exclude={"workers", "gpu"})], work)


def network_of(network: Stage, name: str) -> tuple[Embedding, DeepLayers]:
    """When the embeddings trained on every row and without a head, their network is the baseline too."""
    arrays = network.arrays(name if name in network.manifest["curves"] else EMBEDDINGS)
    layers = range((len(arrays) - len(Embedding._fields)) // 2)
    weights, biases = ([arrays[f"{kind}_{n}"] for n in layers] for kind in LAYER_PARTS)
    return Embedding(*(arrays[field] for field in Embedding._fields)), DeepLayers(weights, biases, arrays["gate"])
