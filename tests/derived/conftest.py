"""A log with two vectors, a sequence and a text, and a tiny encoder that knows the text's synonyms."""

from itertools import product

import numpy as np
import pyarrow as pa
import pytest
from benchmarks.accuracy.kind_logs import labelled, list_column, unit

TOPICS, SYNONYMS, N_ITEMS, LENGTH = 4, 12, 60, 40
WORDS = np.array(["".join(each) for each in product("bdfgklmnprst", "aeiou", "bdfgklmnprst", "aeiou")])
WORDS = np.random.default_rng(0).choice(WORDS, (TOPICS, SYNONYMS), replace=False)
FEATURES = {
    "text": ["title"],
    "category": ["item_id"],
    "numeric": ["price"],
    "vector": ["query_vector", "item_vector"],
    "sequence": {"recent_items": "item_id"},
}


def kinds_log(rows, seed, synonyms=range(SYNONYMS - 3)):
    """Clicks follow the title's topic, the vectors' cosine, and the candidate's being last or like the listed items."""
    rng = np.random.default_rng(seed)
    topic, item, taste = rng.integers(TOPICS, size=rows), rng.integers(N_ITEMS, size=rows), rng.integers(4, size=rows)
    lists = [(own + 4 * rng.integers(N_ITEMS // 4, size=rng.integers(1, 8))).tolist() for own in taste]
    is_last = rng.random(rows) < 0.1
    item[is_last] = [each[-1] for each, last in zip(lists, is_last, strict=True) if last]
    query = unit(rng.normal(size=(rows, LENGTH)))
    vector = unit(rng.uniform(-1, 1, (rows, 1)) * query + unit(rng.normal(size=(rows, LENGTH))))
    columns = {
        "title": [" ".join(words) for words in WORDS[topic[:, None], rng.choice(synonyms, (rows, 3))]],
        "item_id": item,
        "recent_items": pa.array(lists),
        "query_vector": list_column(query + 0.3),
        "item_vector": list_column(vector + 0.3),
        "price": rng.normal(size=rows),
    }
    logits = 1.5 * (topic % 2) + 2 * (query * vector).sum(axis=1) + 1.5 * (item % 4 == taste) + 1.5 * is_last - 2
    return labelled(columns, logits, rng)


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    import torch
    from transformers import BertConfig, BertModel, BertTokenizer

    folder, special = tmp_path_factory.mktemp("encoder"), ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    vocabulary = {word: number for number, word in enumerate([*special, *WORDS.ravel().tolist()])}
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = BertModel(BertConfig(vocab_size=len(vocabulary), **sizes))
    meanings = torch.randn(TOPICS, 1, 16) + 0.2 * torch.randn(TOPICS, SYNONYMS, 16)
    model.embeddings.word_embeddings.weight.data[len(special) :] = meanings.flatten(0, 1)
    model.save_pretrained(folder)
    BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    return folder
