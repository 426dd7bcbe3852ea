"""A synthetic sponsored-search log whose click probability is known.

Every word has a hidden topic. A query and a title are relevant when their topics match, and they draw their words from
different vocabularies, so no letters give that away. The other signals are a keyword repeated from the query, the
match type, each campaign's quality, the hour, and a non-linear function of a few dense columns.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

TOPICS, WORDS_A_TOPIC, FILLER_WORDS, CAMPAIGNS = 24, 120, 300, 200_000
MATCH_TYPES = ("exact", "phrase", "broad", "contextual")
START, DAYS = np.datetime64("2024-01-01T00:00:00", "s"), 14


class _World(NamedTuple):
    words: pa.Array  # the query vocabulary by topic, the title vocabulary by topic, then the filler
    campaign_ids: np.ndarray
    campaign_quality: np.ndarray


@cache
def _world() -> _World:
    """What all logs share, whatever their seed, so that a model trained on one can score another."""
    rng = np.random.default_rng(1703)
    syllables = [consonant + vowel for consonant in "bcdfghjklmnprstvwz" for vowel in "aeiou"]
    n_words = 2 * TOPICS * WORDS_A_TOPIC + FILLER_WORDS
    drawn = ("".join(rng.choice(syllables, rng.integers(2, 5))) for _ in range(2 * n_words))
    words = pa.array(list(dict.fromkeys(drawn))[:n_words])
    return _World(words, rng.choice(10**9, CAMPAIGNS, replace=False), rng.normal(0, 0.5, CAMPAIGNS))


def _zipf(rng: np.random.Generator, values: int, shape: int | tuple[int, int]) -> np.ndarray:
    mass = np.cumsum(1 / np.arange(1, values + 1))
    return np.searchsorted(mass, rng.random(shape) * mass[-1])


def _phrases(words: np.ndarray, lengths: np.ndarray) -> pa.Array:
    kept = words[np.arange(words.shape[1]) < lengths[:, None]]
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    return pc.binary_join(pa.ListArray.from_arrays(offsets, _world().words.take(kept)), " ")


@dataclass(frozen=True)
class SyntheticLog:
    rows: int
    dense_columns: int = 8
    seed: int = 0

    def shard(self, begin: int, end: int) -> pa.Table:
        """The rows from `begin` to `end`, in time order. `click_probability` is the truth, not a feature."""
        world, n = _world(), end - begin
        rng = np.random.default_rng([self.seed, begin])
        topic = rng.integers(TOPICS, size=n)
        title_topic = np.where(rng.random(n) < 0.5, topic, rng.integers(TOPICS, size=n))
        query = topic[:, None] * WORDS_A_TOPIC + _zipf(rng, WORDS_A_TOPIC, (n, 4))
        title = (TOPICS + title_topic[:, None]) * WORDS_A_TOPIC + _zipf(rng, WORDS_A_TOPIC, (n, 8))
        filler = 2 * TOPICS * WORDS_A_TOPIC + _zipf(rng, FILLER_WORDS, (n, 8))
        title[:, 2:] = np.where(rng.random((n, 6)) < 0.4, filler[:, 2:], title[:, 2:])
        repeated = rng.random((n, 2)) < 0.5
        keyword = np.where(repeated, query[:, :2], rng.integers(TOPICS * WORDS_A_TOPIC, size=(n, 2)))
        match_type, campaign = rng.integers(len(MATCH_TYPES), size=n), _zipf(rng, CAMPAIGNS, n)
        seconds = (np.arange(begin, end) * (DAYS * 86_400 / self.rows)).astype(np.int64)
        dense = rng.standard_normal((max(self.dense_columns, 4), n), np.float32)
        dense[self.dense_columns :] = 0
        logit = (
            -2.9
            + 1.9 * (topic == title_topic)
            + 0.35 * repeated.sum(axis=1)
            + np.array([0.4, 0.15, -0.15, -0.4])[match_type]
            + world.campaign_quality[campaign]
            + 0.15 * np.sin(2 * np.pi * seconds / 86_400)
            + 0.4 * dense[0]
            + 0.3 * np.tanh(dense[1] * dense[2])
            + 0.3 * (dense[3] > 0.5)
        )
        probability = 1 / (1 + np.exp(-logit))
        return pa.table(
            {
                "time": START + seconds,
                "query": _phrases(query, rng.integers(2, 5, n)),
                "keyword": _phrases(keyword, np.full(n, 2)),
                "title": _phrases(title, rng.integers(4, 9, n)),
                "match_type": pa.array(MATCH_TYPES).take(match_type),
                "campaign_id": world.campaign_ids[campaign],
                **{name: dense[column] for column, name in enumerate(self.dense_names)},
                "click": (rng.random(n) < probability).astype(np.int8),
                "click_probability": probability.astype(np.float32),
            }
        )

    @property
    def dense_names(self) -> list[str]:
        return [f"dense_{column}" for column in range(self.dense_columns)]

    def pipeline(self, train: str) -> dict[str, object]:
        return {
            "name": "synthetic-clicks",
            "task": "binary",
            "data": {"train": train, "label": "click", "time": "time"},
            "features": {
                "text": ["query", "keyword", "title"],
                "category": ["match_type", "campaign_id"],
                "numeric": self.dense_names,
                "timestamp": ["time"],
            },
        }
