"""How each input column of the newest rows differs from the training rows."""

from collections.abc import Sequence
from operator import itemgetter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedforest.datasets.parts import Part, field_name, matrix_of, packed_rows, table_of
from embedforest.features.featuriser import Featuriser
from embedforest.features.kinds.base import FieldKind
from embedforest.features.kinds.history import SINCE_EVENT
from embedforest.features.rows import Inputs
from embedforest.reporting.tables import Row
from embedforest.tables.columns import decoded

SAMPLE_ROWS, BINS = 50_000, 10
VECTOR_COMPONENTS = 4
TRIALS = 3  # stretches of the training rows that show how far a column moves without drift
MAX_PSI, MAX_MISSING_CHANGE, MAX_UNSEEN_CHANGE = 0.2, 0.05, 0.2  # drift is any of these, beyond chance


def sample_of(jobs: Sequence[tuple[Part, np.ndarray | None]]) -> pa.Table:
    tables = []
    for part, mask in jobs:
        tables.append(part.read() if mask is None else part.read().filter(mask))
        if sum(map(len, tables)) >= SAMPLE_ROWS:
            break
    return pa.concat_tables(tables).slice(0, SAMPLE_ROWS)


def in_file_order(inputs: Inputs, raw: pa.Table) -> pa.Table:
    """Raw rows in the columns of prepared ones, with each row's place as its time."""
    fields = {field_name(field): inputs.strings(raw[name], field) for field, name in enumerate(inputs.fields)}
    numbers, places = inputs.numbers({name: raw[name] for name in inputs.columns}, len(raw)), np.arange(len(raw))
    return table_of(
        fields
        | {"numbers": numbers, "vectors": inputs.vector_kind.vectors(raw, len(raw)), "time": places, "group": places}
    )


def stability_index(before: np.ndarray, after: np.ndarray) -> float:
    """The population stability index of two samples' bin numbers, less what chance alone gives."""
    if not len(before) or not len(after):
        return 0.0
    counts = np.array([np.bincount(each, minlength=2 * BINS) for each in (before, after)])
    counts = counts[:, counts.any(axis=0)] + 0.5
    p, q = counts / counts.sum(axis=1, keepdims=True)
    return max(float((p - q) @ np.log(p / q)) - (len(p) - 1) * (1 / len(before) + 1 / len(after)), 0.0)


def _number_figures(before: np.ndarray, after: np.ndarray) -> Row:
    known = [values[~np.isnan(values)] for values in (before, after)]
    edges = np.quantile(known[0], np.arange(1, BINS) / BINS, method="lower") if len(known[0]) else np.empty(0)
    # Counting from both sides gives a value that fills whole quantiles a bin of its own, so a constant can drift.
    bins = [np.searchsorted(edges, values) + np.searchsorted(edges, values, side="right") for values in known]
    dense = np.split(np.unique(np.concatenate(bins), return_inverse=True)[1], [len(known[0])])
    missing = {"missing_before": float(np.isnan(before).mean()), "missing": float(np.isnan(after).mean())}
    return missing | {"psi": stability_index(*dense)}


def _field_figures(before: pa.Array, after: pa.Array, kind: FieldKind) -> Row:
    """The bins are the commonest IDs or words, and all the rest."""
    old, new = (tokens.filter(pc.not_equal(tokens, "")) for tokens in map(kind.tokens, (before, after)))
    values, counts = old.value_counts().flatten()
    common = values.take(np.argsort(-counts.to_numpy(), kind="stable")[:BINS])
    bins = (pc.index_in(each, common).fill_null(BINS).to_numpy() for each in (old, new))
    return {
        "missing_before": pc.equal(before, "").true_count / len(before),
        "missing": pc.equal(after, "").true_count / len(after),
        # Good and Turing's estimate: the share seen once is the share that the next draws would find new.
        "unseen_before": pc.equal(counts, 1).true_count / max(len(old), 1),
        "unseen": (len(new) - pc.is_in(new, values).true_count) / max(len(new), 1),
        "psi": stability_index(*bins),
    }


def _trials(training: pa.Table, rows: int) -> list[tuple[pa.Table, pa.Table]]:
    """Pairs of the other rows and a stretch. It is cut out as the newest rows were, so requests stay whole."""
    ordered = training.sort_by([("time", "ascending"), ("group", "ascending")])
    size = max(min(rows, len(training) // 8), 1)
    starts = np.linspace(len(training) // 2, len(training) - size, TRIALS).astype(int)
    return [(pa.concat_tables([ordered[:at], ordered[at + size :]]), ordered[at : at + size]) for at in starts]


def _missing_change(row: Row) -> float:
    return float(abs(row["missing"] - row["missing_before"]))


def _has_drifted(row: Row, trials: Sequence[Row], size: int) -> bool:
    chance = 3 / np.sqrt(4 * size)  # three standard errors of a share, at most
    return bool(
        row["psi"] > MAX_PSI + 3 * np.sqrt(2 * BINS) / size + 2 * np.median([each["psi"] for each in trials])
        or _missing_change(row) > MAX_MISSING_CHANGE + chance + 2 * np.median([*map(_missing_change, trials)])
        or row.get("unseen", 0) - row.get("unseen_before", 0) > MAX_UNSEEN_CHANGE + chance
    )


def _vector_figures(featuriser: Featuriser, training: pa.Table, newest: pa.Table) -> list[Row]:
    """By whichever moved most, of a vector's norm and its first components. Another encoder changes those."""
    inputs, rows = featuriser.inputs, []
    packed = (packed_rows(sample, len(inputs.fields)) for sample in (training, newest))
    before, after = (featuriser.with_derived(each).derived for each in packed)
    sources = [list(column.raw_columns) for column in featuriser.layout.derived.label_free]
    for raw_column, name in enumerate(inputs.vector_kind.columns, len(inputs.fields) + len(inputs.number_sources)):
        own = [place for place, source in enumerate(sources) if source == [raw_column]][: 1 + VECTOR_COMPONENTS]
        figures = max((_number_figures(before[:, place], after[:, place]) for place in own), key=itemgetter("psi"))
        rows.append({"column": name, "kind": inputs.vector_kind.name} | figures)
    return rows


def _figures(featuriser: Featuriser, training: pa.Table, newest: pa.Table) -> list[Row]:
    inputs, samples, rows = featuriser.inputs, (training, newest), []
    entries = featuriser.parts(packed_rows(newest, len(inputs.fields))).entries
    for field, (name, kind) in enumerate(zip(inputs.fields, inputs.field_kinds, strict=True)):
        before, after = (decoded(sample[field_name(field)]) for sample in samples)
        rows.append({"column": name, "kind": kind.drift_name or kind.name} | _field_figures(before, after, kind))
        if field >= inputs.n_bags:
            present = pc.not_equal(after, "").to_numpy(zero_copy_only=False)
            rows[-1]["unknown_to_model"] = float((entries[present, field] == 0).sum() / max(present.sum(), 1))
    numbers, at = [matrix_of(sample, "numbers", np.float32) for sample in samples], 0
    for of_numbers, name in ((kind, name) for kind in inputs.number_kinds for name in kind.columns):
        end = at + len([*of_numbers.parts(name)])
        parts, at = [each[:, at:end] for each in numbers], end
        if of_numbers.drift_part is not None:
            figures = _number_figures(*(each[:, of_numbers.drift_part] for each in parts))
            if not all(map(of_numbers.can_show_drift, parts)):
                figures["psi"] = 0.0
            rows.append({"column": name, "kind": of_numbers.name} | figures)
    for place, (part, name) in enumerate(inputs.history_sources, inputs.n_own_numbers):
        if part == SINCE_EVENT:  # it shows a change in how busy the keys are, and settles soon after a log starts
            rows.append({"column": name, "kind": "history"} | _number_figures(*(each[:, place] for each in numbers)))
    return rows + _vector_figures(featuriser, training, newest) if inputs.vector_kind.columns else rows


def drift_rows(featuriser: Featuriser, training: pa.Table, newest: pa.Table) -> list[Row]:
    """One row for each column, from samples of prepared rows. No value of the log appears in them."""
    rows = _figures(featuriser, training, newest)
    trials = [_figures(featuriser, *pair) for pair in _trials(training, len(newest))]
    for row, *own in zip(rows, *trials, strict=True):
        if "unseen" in row:
            row["unseen_before"] = max(row["unseen_before"], float(np.median([each["unseen"] for each in own])))
        row["drifted"] = _has_drifted(row, own, min(len(training), len(newest)))
    return rows
