"""CatBoost and LightGBM on the rows and columns of a pipeline file, as a careful user would run them untuned.

Each peer stops early on the validation rows and returns its predictions for the test rows.
"""

import time

import numpy as np
import pandas as pd
import scipy.sparse
from sklearn.feature_extraction.text import TfidfVectorizer

PATIENCE = 100


def read_splits(folder, pipeline):
    """The train, valid and test frames, each with its labels; groups are made contiguous for the rankers."""
    data = pipeline["data"]
    frames = [pd.read_parquet(folder / data[split]) for split in ("train", "valid", "test")]
    if pipeline["task"] == "ranking":
        frames[:2] = [frame.sort_values(data["group"], kind="stable") for frame in frames[:2]]
    labels = [frame[data["label"]].to_numpy() for frame in frames]
    if pipeline["task"] == "multiclass":
        classes = np.unique(labels[0])
        labels = [np.searchsorted(classes, column) for column in labels]
    return frames, labels


def catboost_frame(frame, features):
    """Texts go in twice, as text and as categories, which is CatBoost's most accurate use of them."""
    texts = features.get("text", [])
    columns = {name: frame[name].fillna("").astype(str) for name in texts + features.get("category", [])}
    # CatBoost splits words at spaces, and refuses a text without any, so each Chinese character becomes a word.
    columns |= {
        f"{name} as text": columns[name].str.replace("([\u4e00-\u9fff])", r" \1 ", regex=True) for name in texts
    }
    return pd.DataFrame(columns | {name: frame[name] for name in features.get("numeric", [])})


class TimeLimit:
    """A CatBoost callback that stops training after so many seconds of processor time, and remembers that it did."""

    def __init__(self, seconds=float("inf")):
        self.end, self.reached = time.process_time() + seconds, False

    def after_iteration(self, info):
        self.reached = time.process_time() > self.end
        return not self.reached


def fit_catboost(pipeline, frames, labels, seed, threads, limit):
    import catboost

    features, task = pipeline["features"], pipeline["task"]
    texts = features.get("text", [])
    kinds = {"cat_features": texts + features.get("category", [])}
    if task in ("binary", "multiclass", "regression"):
        kinds["text_features"] = [f"{name} as text" for name in texts]
    else:
        kinds["cat_features"] += [f"{name} as text" for name in texts]
    train, valid = (
        catboost.Pool(
            catboost_frame(frame, features),
            label,
            group_id=frame[pipeline["data"]["group"]] if task == "ranking" else None,
            **kinds,
        )
        for frame, label in zip(frames[:2], labels[:2], strict=True)
    )
    learner = {"regression": catboost.CatBoostRegressor, "ranking": catboost.CatBoostRanker}.get(
        task, catboost.CatBoostClassifier
    )
    model = learner(random_seed=seed, thread_count=threads, verbose=False, allow_writing_files=False)
    return model.fit(train, eval_set=valid, early_stopping_rounds=PATIENCE, callbacks=[limit])


def catboost_predictions(pipeline, frames, labels, seed, threads, limit):
    model = fit_catboost(pipeline, frames, labels, seed, threads, limit)
    test = catboost_frame(frames[2], pipeline["features"])
    if pipeline["task"] in ("regression", "ranking"):
        return model.predict(test)
    probabilities = model.predict_proba(test)
    return probabilities[:, 1] if pipeline["task"] == "binary" else probabilities


def lightgbm_predictions(pipeline, frames, labels, seed, threads, limit):
    """IDs go in as categories, and texts as TF-IDF of their commonest character grams."""
    import lightgbm

    features, task = pipeline["features"], pipeline["task"]
    blocks = [[] for _ in frames]
    for name in features.get("category", []):
        known = pd.Index(frames[0][name].dropna().unique())
        for block, frame in zip(blocks, frames, strict=True):
            bin_indices = known.get_indexer(frame[name])
            block.append(np.where(bin_indices < 0, np.nan, bin_indices)[:, None])
    for block, frame in zip(blocks, frames, strict=True):
        block.append(frame[features.get("numeric", [])].to_numpy(float))
    for name in features.get("text", []):
        grams = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 3), max_features=2000)
        grams.fit(frames[0][name].dropna().unique())
        for block, frame in zip(blocks, frames, strict=True):
            bin_indices, texts = pd.factorize(frame[name].fillna(""))
            block.append(grams.transform(texts)[bin_indices])
    matrices = [scipy.sparse.hstack([scipy.sparse.csr_matrix(part) for part in block], "csr") for block in blocks]
    train, valid = (
        lightgbm.Dataset(
            matrix,
            label,
            group=frame.groupby(pipeline["data"]["group"]).size() if task == "ranking" else None,
            categorical_feature=list(range(len(features.get("category", [])))),
        )
        for matrix, label, frame in zip(matrices[:2], labels[:2], frames[:2], strict=True)
    )
    params = {"objective": "lambdarank" if task == "ranking" else task, "learning_rate": 0.05, "eval_at": [10]}
    params |= {"seed": seed, "num_threads": threads, "verbose": -1}
    if task == "multiclass":
        params["num_class"] = int(labels[0].max()) + 1
    stop = lightgbm.early_stopping(PATIENCE, verbose=False)
    return lightgbm.train(params, train, 5000, valid_sets=[valid], callbacks=[stop]).predict(matrices[2])


PEERS = {"catboost": catboost_predictions, "lightgbm": lightgbm_predictions}
