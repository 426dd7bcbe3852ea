"""A factorisation machine and DCN-V2 on binary logs of IDs, each tuned on the validation rows.

    python -m benchmarks.accuracy.click_peers DATA [--sets NAME...]

DATA is as for `losses`. Both peers get each category's IDs that were seen twice. The factorisation machine gets numbers
as 16 quantile bins, and DCN-V2 gets them standardised. Importing DeepCTR-Torch asks PyPI for its newest version.
"""

import argparse
import time
from itertools import product
from pathlib import Path

import numba
import numpy as np
import yaml

from benchmarks.accuracy.peers import read_splits

PATIENCE, MAX_EPOCHS = 2, 40
FACTORS, PENALTIES = (4, 16, 64), (0.003, 0.01, 0.03, 0.1)
NETWORK_SETTINGS = ((16, 3), (16, 10), (16, 30))  # the embeddings' width, and the precision of their Gaussian prior


def log_loss(scores, labels):
    return float(np.mean(np.logaddexp(0, scores) - labels * scores))


def encode(frames, features):
    """For each split, the IDs' numbers, the numbers' bins and the standardised numbers."""
    ids, bins, numbers = ([[] for _ in frames] for _ in range(3))
    for name in features.get("category", []):
        counts = frames[0][name].value_counts()
        for own, frame in zip(ids, frames, strict=True):
            own.append(counts.index[counts > 1].get_indexer(frame[name]) + 1)
    for name in features.get("numeric", []):
        known = frames[0][name].dropna()
        edges = np.unique(np.quantile(known, np.arange(1, 16) / 16))
        for own_bins, own, frame in zip(bins, numbers, frames, strict=True):
            own_bins.append(np.searchsorted(edges, frame[name]))
            own.append(((frame[name] - known.mean()) / known.std()).fillna(0).to_numpy())
    return ids, bins, numbers


@numba.njit(fastmath=True)
def machine_epoch(rows, labels, order, table, squares, rate, penalty):
    """Row-wise Adagrad with the penalty at each touch. Column 0 of the table is the bias. A rate of 0 only scores."""
    scores, sums, step = np.empty(len(order)), np.empty(table.shape[1], np.float32), np.empty_like(table[0])
    for i in order:
        sums[:], own = 0, np.float32(0)
        for at in rows[i]:
            for j in range(table.shape[1]):
                sums[j] += table[at, j]
            for j in range(1, table.shape[1]):
                own += table[at, j] ** 2
        scores[i] = table[0, 0] + sums[0] + (np.dot(sums[1:], sums[1:]) - own) / 2
        if rate:
            error = np.float32(1 / (1 + np.exp(-scores[i])) - labels[i])
            table[0, 0] -= 1e-3 * error
            for at in rows[i]:
                for j in range(table.shape[1]):
                    step[j] = error * (sums[j] - table[at, j]) + penalty * table[at, j]
                step[0] = error + penalty * table[at, 0]
                squares[at, 0] += step[0] ** 2
                squares[at, 1] += np.dot(step[1:], step[1:]) / (len(step) - 1)
                table[at, 0] -= rate * step[0] / np.sqrt(squares[at, 0])
                scale = np.float32(rate / np.sqrt(squares[at, 1]))
                for j in range(1, table.shape[1]):
                    table[at, j] -= scale * step[j]
    return scores


def stopping_early(train_epoch, scores_of, labels):
    """The validation and test losses at the epoch that is best on validation rows."""
    found = []
    while len(found) < MAX_EPOCHS and (not found or len(found) - 1 - found.index(min(found)) < PATIENCE):
        train_epoch()
        found.append(tuple(log_loss(scores_of(split), labels[split]) for split in (1, 2)))
    return min(found)


def factorisation_machine(encoded, labels):
    ids, bins, _ = encoded
    columns = [np.column_stack(own + more) for own, more in zip(ids, bins, strict=True)]
    firsts = np.cumsum([1, *np.max([each.max(axis=0) for each in columns], axis=0) + 1])
    rows, rng = [(each + firsts[:-1]).astype(np.int32) for each in columns], np.random.default_rng(0)

    def fit(factors, penalty):
        table = rng.normal(0, 0.05, (firsts[-1], 1 + factors)).astype(np.float32)
        table[:, 0], squares = 0, np.full((firsts[-1], 2), [1.0, 0.01], np.float32)
        table[0, 0] = np.log(labels[0].mean() / (1 - labels[0].mean()))

        def run(split, order, rate):
            return machine_epoch(rows[split], labels[split], order, table, squares, *np.float32([rate, penalty]))

        train = lambda: run(0, rng.permutation(len(rows[0])), 0.1)  # noqa: E731
        return stopping_early(train, lambda split: run(split, np.arange(len(rows[split])), 0), labels)

    # On large logs the penalty is chosen with the fewest factors, and then the factors with that penalty.
    if rows[0].size < 5_000_000:
        return {settings: fit(*settings) for settings in product(FACTORS, PENALTIES)}
    found = {(FACTORS[0], penalty): fit(FACTORS[0], penalty) for penalty in PENALTIES}
    penalty = min(found, key=found.get)[1]
    return found | {(FACTORS[1], penalty): fit(FACTORS[1], penalty)}


def dcn_v2(encoded, labels):
    import torch
    from deepctr_torch.inputs import DenseFeat, SparseFeat
    from deepctr_torch.models import DCN

    ids, _, numbers = encoded
    inputs = [
        torch.tensor(np.column_stack(own + more), dtype=torch.float32) for own, more in zip(ids, numbers, strict=True)
    ]
    targets, batch = torch.tensor(labels[0]), 4_096 if len(labels[0]) > 500_000 else 512

    def fit(width, penalty):
        columns = [SparseFeat(f"id{k}", int(column.max()) + 1, width) for k, column in enumerate(ids[0])]
        columns += [DenseFeat(f"x{k}") for k in range(len(numbers[0]))]
        model = DCN(columns, columns, cross_parameterization="matrix", dnn_hidden_units=(128, 64), init_std=0.01)
        tables = [each for name, each in model.named_parameters() if "embedding_dict" in name]
        rest = [each for name, each in model.named_parameters() if "embedding_dict" not in name]
        groups = [{"params": tables, "weight_decay": penalty / len(targets), "lr": 0.01}, {"params": rest}]
        optimiser = torch.optim.Adam(groups, 0.002, fused=True)

        def train():
            for rows in torch.randperm(len(targets)).split(batch):
                optimiser.zero_grad()
                torch.nn.functional.binary_cross_entropy(model(inputs[0][rows]).ravel(), targets[rows]).backward()
                optimiser.step()
            for group in optimiser.param_groups:
                group["lr"] *= 0.7

        @torch.no_grad()
        def scores_of(split):
            return torch.cat([model(rows) for rows in inputs[split].split(8_192)]).ravel().double().logit(1e-7).numpy()

        return stopping_early(train, scores_of, labels)

    return {settings: fit(*settings) for settings in NETWORK_SETTINGS}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sets", nargs="+")
    options = parser.parse_args()
    for name in options.sets or sorted(path.parent.name for path in options.data.glob("*/pipeline.yaml")):
        pipeline = {"task": "binary"} | yaml.safe_load((options.data / name / "pipeline.yaml").read_text())
        frames, labels = read_splits(options.data / name, pipeline)
        encoded, labels = encode(frames, pipeline["features"]), [each.astype(np.float32) for each in labels]
        for peer in (factorisation_machine, dcn_v2):
            started, found = time.process_time(), peer(encoded, labels)
            best = min(found, key=found.get)
            tried = {settings: round(valid, 4) for settings, (valid, _) in found.items()}
            print(f"{name}, {peer.__name__}: test loss {found[best][1]:.4f} with {best}, ", end="")
            print(f"{time.process_time() - started:.0f} s to tune. Validation losses: {tried}", flush=True)


if __name__ == "__main__":
    main()
