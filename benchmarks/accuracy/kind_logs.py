"""Generated logs with vectors and with sequences. Each has `chance`, the true probability, which no model reads."""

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
