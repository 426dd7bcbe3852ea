"""Finding the columns that have broken since the champion's data: emptied, stuck, rescaled or recoded.

The gate's losses can't show these, since its rows are broken too, and on those the challenger is the better model.
"""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter

import numpy as np
import pyarrow as pa

from embedforest.features.counting import cross_of
from embedforest.features.featuriser import Featuriser
from embedforest.model.compatibility import Changes
from embedforest.model.model import Model
from embedforest.retraining.catch_up import keys_of
from embedforest.retraining.profiles import Period, Profile, number_period

MIN_EXPECTED_ROWS = 40  # fewer that fail to appear may be chance
DENSE_FALL, SPARSE_FALL = 2.5, 20.0  # the factor by which a share must fall, if it was over a half and if not
# The factor by which numbers must move: if their spread moves too, if it doesn't, and if they follow the calendar.
RESCALED, SHIFTED, CALENDAR = 3.0, 10.0, 500.0
STEADY_PERIODS, COMMONEST_IDS = 3, 10
BIN_EDGE_RATIO, MANY_VALUES = 15.0, 3  # for a champion without a profile
OPPOSITE = -0.5  # the correlation of two models' scores below which their labels mean opposite things
Periods = Sequence[Period]


def _newly_odd(old: Periods, new: Periods, is_odd: Callable[[Period], bool]) -> list[Period]:
    """The odd periods that count as a change.

    All of them count if they are most of the window and the champion's newest period wasn't odd. Otherwise the newest
    counts, if none of the champion's was odd.
    """
    odd = [period for period in new if is_odd(period)]
    if 2 * len(odd) > len(new) and not is_odd(old[-1]):
        return odd
    return [new[-1]] if is_odd(new[-1]) and not any(map(is_odd, old)) else []


def _fall(share: Callable[[Period], float], words: str, old: Periods, new: Periods) -> str | None:
    usual = float(np.median([*map(share, old)]))
    limit = usual / (DENSE_FALL if usual > 0.5 else SPARSE_FALL)
    odd = _newly_odd(old, new, lambda period: share(period) < limit)
    if usual * sum(period.rows for period in odd) < MIN_EXPECTED_ROWS:
        return None
    return f"{words} in {share(odd[-1]):.1%} of rows, against {usual:.1%}"


def _rescaling(old: Periods, new: Periods) -> str | None:
    """The more a column moved between the champion's periods, the further it may go beyond them."""
    old, new = ([period for period in periods if period.size] for periods in (old, new))
    if not old or not new:
        return None
    sizes, spreads = np.array([(period.size, period.spread) for period in old], float).T
    settled = sizes[: max(len(sizes) - 1, 1)]  # a change may have begun in the newest
    spread, movement = float(np.median(spreads)), settled.max() / settled.min()
    follows_calendar = np.ptp(settled) > spread or np.median([period.varied for period in old]) == 0

    def is_odd(period: Period) -> bool:
        size, own_spread = period.size or 0.0, period.spread or 0.0
        factor = max(size / sizes.max(), sizes.min() / size)
        if follows_calendar:
            return bool(factor > CALENDAR)
        spread_moved = own_spread >= 2 * spread if size > sizes.max() else 2 * own_spread <= spread
        return bool(factor > movement * (RESCALED if spread_moved else SHIFTED))

    if odd := _newly_odd(old, new, is_odd):
        return f"has values {(odd[-1].size or 0.0) / np.median(sizes):.3g} times as large as those"
    return None


def _recoding(old: Periods, new: Periods) -> str | None:
    """Only for a small set of IDs that stayed in use throughout. Other IDs come and go."""
    vocabularies = [set(period.vocabulary or ()) for period in old]
    commonest = {each for period in old for each in (period.vocabulary or ())[:COMMONEST_IDS]}
    steady, known = set.intersection(*vocabularies), set.union(*vocabularies)
    if len(old) < STEADY_PERIODS or len(steady) < 2 or len(steady & commonest) < 0.8 * len(commonest):
        return None
    odd = _newly_odd(old, new, lambda period: bool(period.vocabulary) and known.isdisjoint(period.vocabulary or ()))
    return "has none of the IDs that were always" if odd else None


RULES: list[Callable[[Periods, Periods], str | None]] = [
    partial(_fall, attrgetter("present"), "has a value"),
    partial(_fall, attrgetter("varied"), "differs from its commonest value"),
    _rescaling,
    _recoding,
]


def changed_columns(old: Profile, new: Profile, where: str = "the champion's data") -> Changes:
    changes = {}
    for name, periods in new.items():
        if periods and old.get(name) and (found := next(filter(None, (r(old[name], periods) for r in RULES)), None)):
            changes[name] = f"{name!r} {found} in {where}"
    return changes


def changed_within(profile: Profile) -> Changes:
    """The newest period against the older half of the same window."""
    older = {name: periods[: len(periods) // 2] for name, periods in profile.items()}
    enough = {name: periods for name, periods in older.items() if len(periods) >= STEADY_PERIODS}
    return changed_columns(enough, {name: periods[-1:] for name, periods in profile.items()}, "the older rows")


def changed_label(name: str, champion: Model, challenger: Model) -> Changes:
    """For a whole window. The check of partitions against their neighbours finds a change within one."""
    old, new = (float(model.featuriser.linear_base[-1, 0]) for model in (champion, challenger))
    shift = champion.target.label_shift(old, challenger.target, new)
    return {name: f"{name!r} {shift} in the champion's data"} if shift else {}


def reversed_label(name: str, champion: np.ndarray, challenger: np.ndarray) -> Changes:
    """From the two models' raw scores. Swapping two classes of equal size changes no rate."""
    old, new = ((raw - raw.mean(axis=0)).ravel() for raw in (champion, challenger))
    if old @ new < OPPOSITE * np.linalg.norm(old) * np.linalg.norm(new):
        return {name: f"{name!r} seems reversed: the challenger scores high where the champion scores low"}
    return {}


def changed_since_model(featuriser: Featuriser, sample: pa.Table) -> Changes:
    """For a champion without a profile, whose bin edges and counted IDs still tell a little of its data.

    `sample` is of the whole window, and has those of the champion's columns that are still read in the same way.
    """
    inputs, changes = featuriser.inputs, {}
    columns = {name: sample[name] if name in sample.column_names else pa.nulls(len(sample)) for name in inputs.columns}
    n_ids = np.bincount(cross_of(keys_of(featuriser)), minlength=len(inputs.fields))

    def judge_variety(name: str, before: int, now: int) -> None:
        if name in sample.column_names and now <= 1 and before >= MANY_VALUES:
            changes[name] = f"{name!r} has {'only one' if now else 'no'} value, but varied in the champion's data"

    for field, name in enumerate(inputs.fields):
        judge_variety(name, n_ids[field], len(set(inputs.strings(columns[name], field).unique().to_pylist()) - {""}))
    numbers = inputs.numbers(columns, len(sample)).T
    for name, values, padded in zip(inputs.numeric, numbers, featuriser.label_free_edges, strict=False):
        edges, distinct = padded[np.isfinite(padded)], np.unique(values[np.isfinite(values)])
        judge_variety(name, len(edges) + 1, len(distinct))
        before, now = number_period(edges).spread, number_period(distinct).spread
        if before and now and max(now / before, before / now) > BIN_EDGE_RATIO:
            changes[name] = f"{name!r} has values {now / before:.3g} times as far apart as in the champion's data"
    return changes
