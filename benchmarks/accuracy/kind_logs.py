"""Generated logs with vectors and with sequences. Each has `chance`, the true probability, which no model reads."""

from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from scipy.special import expit


def standard(values):
    return (values - values.mean()) / values.std()


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def list_column(matrix):
    return pa.FixedSizeListArray.from_arrays(matrix.astype(np.float32).ravel(), matrix.shape[1])


def labelled(columns, logits, rng):
    chance = expit(logits)
    return pa.table(columns | {"chance": chance, "y": (rng.random(len(chance)) < chance).astype(np.int8)})


def vector_log(effect, rows, length, seed):
    """Unit vectors around 60 topics, with a common offset and a falling spectrum, as text encoders give.

    The `effect` is `linear` in the item's vector, a rate for each of its `topics`, or the `match` of the item's and the
    query's vectors with a little of the other two. A number and a category count in all three.
    """
    rng = np.random.default_rng(seed)
    mixing = np.linalg.qr(rng.normal(size=(length, length)))[0] * np.arange(1, length + 1)[:, None] ** -0.4
    topics, offset = rng.normal(size=(60, length)), 0.5 * unit(rng.normal(size=length))

    def draw(topic):
        return unit(unit((topics[topic] + 0.8 * rng.normal(size=(rows, length))) @ mixing) + offset)

    topic, price, slot = rng.integers(60, size=rows), rng.normal(size=rows), rng.integers(8, size=rows)
    item = draw(topic)
    columns = {"item_vector": list_column(item), "price": price, "slot": slot}
    linear, rates = standard(item @ rng.normal(size=length)), rng.normal(size=60)[topic]
    if effect == "match":
        query = draw(np.where(rng.random(rows) < 0.4, topic, rng.integers(60, size=rows)))
        columns["query_vector"] = list_column(query)
        logits = standard((query * item).sum(axis=1)) + 0.4 * linear + 0.4 * rates
    else:
        logits = 1.2 * {"linear": linear, "topics": rates}[effect]
    return labelled(columns, logits - 0.4 * price + 0.3 * rng.normal(size=8)[slot] - 1.2, rng)


def sequence_log(effect, rows, seed, n_items=3_000, longest=30):
    """Each row has its own list of 0 to `longest` items. Items lie around 40 topics, and some are far more common.

    A click is likelier if the candidate was listed lately, and if it is like a listed item, above all a recent one.
    With the `effect` `interests`, a list keeps mostly to three topics. With `unrelated`, its items are drawn at random,
    so only the labels show which items are alike.
    """
    rng, n_topics = np.random.default_rng(seed), 40
    topic, appeal = np.arange(n_items) % n_topics, 0.5 * rng.normal(size=n_items)
    tastes = unit(unit(rng.normal(size=(n_topics, 12)))[topic] + 0.15 * rng.normal(size=(n_items, 12)))
    ranks = np.arange(n_items // n_topics)
    topics = rng.integers(n_topics, size=(rows, longest + 1))
    if effect == "interests":
        own = np.take_along_axis(rng.integers(n_topics, size=(rows, 3)), rng.integers(3, size=topics.shape), axis=1)
        topics = np.where(rng.random(topics.shape) < [0.4, *[0.85] * longest], own, topics)
    drawn = topics + n_topics * rng.choice(ranks, topics.shape, p=1 / (ranks + 3) / (1 / (ranks + 3)).sum())
    candidate, by_age, sizes = drawn[:, 0], drawn[:, 1:], rng.integers(longest + 1, size=rows)
    again = np.flatnonzero((rng.random(rows) < 0.1) & (sizes > 0))
    candidate[again] = by_age[again, rng.integers(sizes[again])]
    weights = 0.9 ** np.arange(longest) * (np.arange(longest) < sizes[:, None])
    likeness = np.column_stack([(tastes[candidate] * tastes[items]).sum(axis=1) for items in by_age.T])
    alike = np.log1p((weights * np.maximum(likeness, 0) ** 3).sum(axis=1))
    repeat, price = (weights**3 * (by_age == candidate[:, None])).max(axis=1), rng.normal(size=rows)
    lists = [items[:size][::-1] for items, size in zip(by_age, sizes, strict=True)]
    columns = {"item_id": candidate, "recent_items": pa.array(lists), "price": price}
    return labelled(columns, standard(alike) + repeat + appeal[candidate] - 0.3 * price - 1.3, rng)


def next_film_log(ratings, seed, longest=30):
    """From MovieLens-100K's ratings, in time order: each film that a user rated next, and one that another row has."""
    rng = np.random.default_rng(seed)
    users, films, _, times = np.array([line.split() for line in ratings if line[0].isdigit()], np.int64).T
    seen, rows = defaultdict(list), []
    for at in np.lexsort((rng.random(len(times)), times)):
        before = {"recent_items": seen[users[at]][-longest:], "time": times[at]}
        rows += [before | {"item_id": films[at], "y": 1}, before | {"item_id": rng.choice(films), "y": 0}]
        seen[users[at]].append(films[at])
    return pa.Table.from_pylist(rows)


def write_set(folder, table, features, **data):
    """The first 80% of the rows train, and the rest validate and test. Returns the pipeline file."""
    folder.mkdir(parents=True, exist_ok=True)
    edges = [int(share * len(table)) for share in (0, 0.8, 0.9, 1)]
    files = {split: f"{split}.parquet" for split in ("train", "valid", "test")}
    for name, first, end in zip(files.values(), edges, edges[1:], strict=False):
        pq.write_table(table[first:end], folder / name)
    pipeline = {"task": "binary", "data": files | {"label": "y"} | data, "features": features}
    (folder / "pipeline.yaml").write_text(yaml.safe_dump(pipeline))
    return folder / "pipeline.yaml"
