"""Scoring the challenger and the champion on the same unseen rows, for the gate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from embedforest import storage
from embedforest.datasets.canonical import as_logged
from embedforest.datasets.featurised import featurised_table
from embedforest.datasets.parts import Part, packed_rows, parts_of, weighted_labels_of
from embedforest.datasets.shuffle import shard_rows_of
from embedforest.datasets.stage_outputs import FittedFeatures, Prepared
from embedforest.errors import InputError
from embedforest.model.compatibility import Changes, changed_inputs, columns_read_alike, unaccepted
from embedforest.model.latency import SINGLE_ROWS
from embedforest.model.model import Model
from embedforest.retraining import gate, unseen
from embedforest.retraining.catch_up import EARLIER, LATER, count_newer_rows
from embedforest.retraining.champion import AS_TRAINED, SEEN_ROWS, Champion
from embedforest.retraining.column_changes import changed_label, reversed_label
from embedforest.retraining.gate import CHALLENGER, CHAMPION, CONSTANT, Check
from embedforest.retraining.window import SplitFiles
from embedforest.runtime.progress import Progress, say
from embedforest.runtime.run import Run
from embedforest.selection.scoring import raw_scores
from embedforest.stages.prepare import prepare
from embedforest.tables.sources import check_columns, first_rows
from embedforest.tasks.target import WeightedLabels
from embedforest.tracking.registry import load

MAX_VALUES = 4_000_000  # rows x outputs that the gate reads
ENOUGH_ROWS = 100
Jobs = list[tuple[Part, np.ndarray]]  # test parts, and which of their rows count


class Verdict(NamedTuple):
    checks: list[Check]
    model: Model  # the one to register: with its counts caught up, if it passed and that lowers its loss
    rows: Jobs
    notes: list[str]
    catch_up: dict[str, float]  # the loss on the gate's rows `without` and `with` the counts of the rows before them
    changes: Mapping[str, str] = {}  # changes to columns that only the two models' scores reveal

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)


class _Defender(NamedTuple):
    """The champion, with the rows on which it is compared with the challenger."""

    model: Model
    prepared: Prepared  # the challenger's rows, in the columns that this model reads
    masks: unseen.Masks
    until: float = -np.inf  # it has learned from the test rows up to this time
    as_trained: bool = False
    note: str = ""


def score_prepared(model: Model, job: tuple[Part, np.ndarray]) -> tuple[np.ndarray, WeightedLabels]:
    """The labels lack the training-only effects, which would favour a model that had learned them.

    NDCG needs whole grades, so a ranking's labels are as logged.
    """
    table = job[0].read().filter(job[1])
    labelled = weighted_labels_of(as_logged(table) if model.target.by_group else table)
    rows = packed_rows(table, len(model.featuriser.inputs.fields))
    return raw_scores([model], featurised_table(model.featuriser, table, rows))[0], labelled


@dataclass(frozen=True)
class Challenge:
    run: Run
    splits: SplitFiles
    prepared: Prepared
    features: FittedFeatures
    changed: Changes  # the columns whose values have changed since the champion's data

    def _in_columns_of(self, model: Model) -> Prepared:
        """With equal shards, the same rows land in the same places whichever columns are read."""
        pipeline, inputs = self.run.pipeline, self.prepared.inputs
        segment = next(iter(model.other_columns), pipeline.data.segment)
        if model.featuriser.inputs == inputs and segment == pipeline.data.segment:
            return self.prepared
        say("The champion reads other columns, so the rows are prepared again for it.")
        changes = {"segment": segment, "shard_rows": shard_rows_of(pipeline.data, inputs.n_values)}
        pipeline = pipeline.model_copy(update={"data": pipeline.data.model_copy(update=changes)})
        run = replace(self.run, pipeline=pipeline, seconds={}, peak_bytes={}, rows_used={})
        return prepare(run, model.featuriser.inputs, self.splits.files, like=self.prepared)

    def _every_row(self) -> unseen.Masks:
        return [np.ones(part.rows, bool) for part in parts_of(self.prepared, "test")]

    def _defender(self, champion: Champion) -> _Defender:
        history, model, prepared = champion.history, champion.model, self._in_columns_of(champion.model)
        if history and history.order is None:
            seen = storage.read_arrays(f"{champion.fetch(SEEN_ROWS)}/hashes.npz")
            masks = self.run.step("find unseen rows", partial(unseen.rows_not_in, self.run, prepared, seen))
            return _Defender(model, prepared, masks)
        if not history or history.order != self.splits.order:
            note = "Which rows the champion learned from is unknown, so the comparison may favour it."
            return _Defender(model, prepared, self._every_row(), note=note)
        after = partial(unseen.rows_after, self.run, self.splits, prepared)
        served, earlier = after(history.learned_until), after(history.trained_until)
        if _count(served) >= min(ENOUGH_ROWS, _count(earlier)):
            return _Defender(model, prepared, served, history.learned_until)
        note = "The champion's counts include nearly all the test rows, so both are judged without catching up."
        return _Defender(load(champion.fetch(AS_TRAINED)), prepared, earlier, history.trained_until, True, note)

    def _unreadable(self, champion: Model) -> Changes:
        """The champion's columns that the log has lost, or that no longer hold what it reads."""
        files, found = [file for files in self.splits.files.values() for file in files], {}
        newest = self.splits.files.get("test", self.splits.files["train"])[::-1]
        alike = columns_read_alike(champion.featuriser.inputs, self.prepared.inputs)
        for name in [name for name in champion.columns if name not in alike]:
            try:
                check_columns(files, [name])
                sample = first_rows(newest, [name], SINGLE_ROWS)
                champion.for_timing().predict(sample, shared=dict.fromkeys(set(champion.columns) - {name}))
            except InputError as error:
                found[name] = f"the champion can't be scored: {str(error).rstrip('.')}"
        return found

    def _scores(self, model: Model, jobs: Jobs, progress: Progress) -> tuple[np.ndarray, WeightedLabels]:
        rows, model = [int(mask.sum()) for _, mask in jobs], replace(model, history=None)  # the rows have theirs
        scores, truths = zip(*self.run.map("gate", partial(score_prepared, model), jobs, rows, progress), strict=True)
        return np.concatenate(scores), WeightedLabels(*map(np.concatenate, zip(*truths, strict=True)))

    def _latencies(self, models: Mapping[str, Model]) -> dict[str, float]:
        columns = list(dict.fromkeys(name for model in models.values() for name in model.columns))
        sample: pa.Table = first_rows(self.splits.files["train"][::-1], columns, SINGLE_ROWS)
        return gate.one_row_latencies({name: model.for_timing() for name, model in models.items()}, sample)

    def decide(self, challenger: Model, champion: Champion | None) -> Verdict:
        """If the champion can't be scored on these rows or labels, the challenger is judged as a first model."""
        if champion is None:
            return self._judge(challenger, None)
        label, accepted = self.run.pipeline.data.label, self.run.pipeline.retrain.gate.accept_columns
        meaning, unreadable = {}, self._unreadable(champion.model)
        changes = self.changed | changed_inputs(champion.model, challenger) | unreadable
        if champion.model.target.same_meaning(challenger.target):
            changes |= changed_label(label, champion.model, challenger)
        else:
            meaning[label] = "the champion has another task, other classes or another positive class"
        verdict = self._judge(challenger, None if meaning or unreadable else champion)
        changes |= verdict.changes
        waiting = {"meaning": unaccepted(meaning, accepted), "columns": unaccepted(changes, accepted)}
        failures = [gate.columns_check(found, name) for name, found in waiting.items() if found]
        notes = [f"Accepted: {change}." for change in (meaning | changes).values() if not failures]
        return verdict._replace(checks=verdict.checks + failures, notes=verdict.notes + notes)

    def _judge(self, challenger: Model, champion: Champion | None) -> Verdict:
        defender = self._defender(champion) if champion else None
        masks = defender.masks if defender else self._every_row()
        if _count(masks) < gate.MIN_ROWS:
            unseen_by = " that the champion didn't learn from" if defender else ""
            reason = f"there are {_count(masks)} test rows{unseen_by}, and the gate needs {gate.MIN_ROWS}"
            return Verdict([Check("rows", False, reason)], challenger, [], [], {})
        return self.run.step("gate", partial(self._compete, challenger, defender, masks))

    def _compete(
        self, challenger: Model, defender: _Defender | None, masks: unseen.Masks, progress: Progress
    ) -> Verdict:
        """The champion's counts reach up to the gate's rows, so the challenger's may too, if that lowers its loss."""
        settings, target = self.run.pipeline.retrain, self.prepared.target
        jobs = _jobs(self.prepared, masks, target.n_outputs)
        raw, labelled = self._scores(challenger, jobs, progress)
        constant = np.broadcast_to(target.base_score(np.array(self.prepared.totals)), raw.shape)
        models, scores, losses, newer = {CHALLENGER: challenger}, {CHALLENGER: raw, CONSTANT: constant}, {}, None
        if settings.catch_up and self.splits.order and challenger.featuriser.n_counting:
            until = defender.until if defender and self.splits.order == "time" else -np.inf
            newer = count_newer_rows(self.run, self.prepared, self.features, challenger, until, progress)
            fresher = self._scores(newer.through(EARLIER), jobs, progress)[0]
            losses = {"without": target.loss(raw, labelled), "with": target.loss(fresher, labelled)}
            if losses["with"] >= losses["without"]:
                newer = None
            elif not (defender and defender.as_trained):
                scores[CHALLENGER] = fresher
        if defender:
            raw = self._scores(defender.model, _jobs(defender.prepared, masks, target.n_outputs), progress)[0]
            models[CHAMPION], scores[CHAMPION] = defender.model, target.converted(defender.model.target, raw)
        checks = gate.judge(settings.gate, target, labelled, scores, self._latencies(models))
        verdict = Verdict(checks, challenger, jobs, [defender.note] if defender and defender.note else [], losses)
        if defender:
            label = self.run.pipeline.data.label
            verdict = verdict._replace(changes=reversed_label(label, scores[CHAMPION], scores[CHALLENGER]))
        return verdict._replace(model=newer.through(LATER)) if newer and verdict.passed else verdict


def _count(masks: Sequence[np.ndarray]) -> int:
    return sum(int(mask.sum()) for mask in masks)


def _jobs(prepared: Prepared, masks: unseen.Masks, n_outputs: int) -> Jobs:
    """Every part is a random sample, so the first few are one too."""
    jobs = [(part, mask) for part, mask in zip(parts_of(prepared, "test"), masks, strict=True) if mask.any()]
    return jobs[: 1 + np.searchsorted(np.cumsum([mask.sum() for _, mask in jobs]), MAX_VALUES // n_outputs)]
