"""The third step: train each engine's two-step model further, with its splits made fuzzy (section 5.3)."""

from functools import partial

from embedforest import spec
from embedforest.datasets.parts import parts_of, rank_shard, total_rows, weighted_labels_of
from embedforest.errors import InputError
from embedforest.forests.engines import EMBEDDED, TABULAR
from embedforest.model.model import Model
from embedforest.runtime.progress import Progress
from embedforest.runtime.run import Manifest, Run, Stage, scratch
from embedforest.runtime.worker_group import WorkerGroup
from embedforest.selection.candidates import FUZZY, HARDENED, Candidates, valid_sample
from embedforest.selection.scoring import first_rows, raw_scores, stack_bin_indices
from embedforest.selection.trained import Assembler, Source, Trained, write_refined
from embedforest.stages.network import example_readers

SCALE_ROWS = 20_000  # training rows from which the columns' scales are measured


def _phases(pipeline: spec.Pipeline, start: Model, sources: dict[Source, float]) -> list[tuple[tuple[str, ...], bool]]:
    """The kinds of row that each phase trains on, and whether the embeddings learn from them.

    Embeddings have memorised their own rows, so they go on with the held-out ones. Before that, a model that rests
    mainly on tabular trees trains its forest on every row, as those trees were.
    """
    if pipeline.forest.rows == "all" or start.embedding is None:
        return [(("fit", "held_out"), start.embedding is not None)]
    weights = {source.name: weight for source, weight in sources.items()}
    on_tabular = weights.get(TABULAR, 0) > weights[EMBEDDED] and start.n_trees > 0
    return [(("fit", "held_out"), False)] * on_tabular + [(("held_out",), True)]


def _train(
    pipeline: spec.Pipeline,
    trained: Trained,
    name: str,
    sources: dict[Source, float],
    bias: float,
    folder: str,
    worker_group: WorkerGroup,
) -> Manifest:
    from embedforest.network.fuzzy_model import bin_frequencies, with_fixed_score
    from embedforest.network.refining import Phase, RefineJob, refine

    start, featurised = Assembler(trained, servable=False).model(sources, bias), trained.featurised
    kinds = [FUZZY, HARDENED] if pipeline.refine.harden else [FUZZY]
    if start.embedding is None and not len(start.forest.nodes.splits()[0]):
        return {"improved": dict.fromkeys(kinds, False), "curve": []}
    valid = [
        part.read() for part in rank_shard(valid_sample(featurised, start.target), worker_group.rank, worker_group.size)
    ]

    def loss(model: Model) -> float:
        sums = [model.target.training_losses(raw_scores([model], rows)[0], weighted_labels_of(rows)) for rows in valid]
        total, weight = worker_group.sum(*(sum(float(each[k].sum()) for each in sums) for k in (0, 1)))
        return float(total / max(weight, 1e-300))

    def phase(roles: tuple[str, ...], embeddings: bool) -> Phase:
        parts = parts_of(featurised, *roles)
        own = rank_shard(parts, worker_group.rank, worker_group.size)
        if not all(worker_group.gather(bool(own))):
            raise InputError(
                f"The third step has {total_rows(parts)} rows, too few (or too few groups) for "
                f"{worker_group.size} workers. "
                "Lower network.workers."
            )
        readers = example_readers(start.featuriser, own)
        return Phase([partial(with_fixed_score, start, read) for read in readers], total_rows(parts), embeddings)

    job = RefineJob(
        name=name,
        settings=pipeline.refine,
        start=start,
        counts=bin_frequencies(stack_bin_indices(start, first_rows(featurised, "fit", SCALE_ROWS))),
        phases=[phase(*plan) for plan in _phases(pipeline, start, sources)],
        loss=loss,
        mean_weight=trained.prepared.manifest["totals"][0] / total_rows(parts_of(featurised, "fit", "held_out")),
        gpu=pipeline.network.gpu,
        seed=pipeline.seed,
        checkpoint=scratch(folder, "refine.pt"),
    )
    fuzzy, hardened, curve = refine(job, worker_group)
    models = {FUZZY: fuzzy, HARDENED: hardened}
    for kind, model in models.items():
        if model is not None and worker_group.rank == 0:
            write_refined(folder, kind, model)
    return {"improved": {kind: models[kind] is not None for kind in kinds}, "curve": curve}


def refine_forests(run: Run, trained: Trained) -> dict[str, Stage]:
    """A stage for each engine that `refine` names."""
    pipeline, network = run.pipeline, run.pipeline.network

    def work(engine: str, folder: str, progress: Progress) -> Manifest:
        (start,) = Candidates(pipeline, trained, servable=False).two_step(engine)
        train = partial(_train, pipeline, trained, f"refine_{engine}", start.sources, start.bias, folder)
        return run.worker_group(train, network.workers, progress, torch=True, gpu=network.gpu)

    settings = pipeline.refine.model_dump(exclude={"engine"})
    return {
        engine: run.stage(f"refine_{engine}", [stage, settings], partial(work, engine))
        for engine, stage in trained.forests.items()
        if pipeline.refine.enabled and engine in (pipeline.refine.engine or trained.forests)
    }
