"""Matching the column names in a pipeline or model to those in a file."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from embedforest.errors import InputError


def plain_name(name: str) -> str:
    """One spelling for "Campaign ID ", "campaign-id" and "campaign_id"."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def match_columns(present: Sequence[str], wanted: Iterable[str], where: str, advice: str = "") -> dict[str, str]:
    """Each wanted column's name in `present`: its own, or else the one other spelling of it."""
    counts, matches = Counter(present), {name: name for name in wanted}
    if absent := [name for name in matches if name not in counts]:
        spellings = defaultdict(list)
        for name in present:
            if name not in matches:
                spellings[plain_name(name)].append(name)
        found = {name: spellings.pop(plain_name(name), []) for name in absent}
        if missing := [repr(name) for name in absent if len(found[name]) != 1]:
            raise InputError(f"{where} has no column {_some(missing)}. Its columns are: {_some(present)}.{advice}")
        matches |= {name: found[name][0] for name in absent}
    for name in matches.values():
        if counts[name] > 1:
            raise InputError(f"{where} has {counts[name]} columns named {name!r}. Rename all but one.")
    return matches


def names_among(present: Iterable[Any], names: Sequence[str]) -> list[str]:
    """Those of `names` that are present, in their own spelling or in one that is not another's."""
    present = set(map(str, present))
    others = set(map(plain_name, present.difference(names)))
    return [name for name in names if name in present or (others and plain_name(name) in others)]


def match_keys(row: Mapping[Any, Any], wanted: Iterable[str], where: str) -> dict[str, Any]:
    """A row's values under the wanted names."""
    values = {str(key): value for key, value in row.items()}
    return {name: values[found] for name, found in match_columns(list(values), wanted, where).items()}


def _some(names: Sequence[str]) -> str:
    return ", ".join(name[:100] for name in names[:40]) + (", ..." if len(names) > 40 else "")
