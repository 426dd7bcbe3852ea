"""Time `Forest.predict` beside other tree scorers, on one core. See docs/benchmarks/forest-speed.md."""

import argparse
import time
from collections.abc import Iterator
from functools import partial
from itertools import cycle
from pathlib import Path

import lightgbm as lgb
import numpy as np

from benchmarks.trees import models as forest_models
from benchmarks.trees import peers as forest_peers
from benchmarks.trees.peers import Way
from embedforest.trees import Forest

OURS = "embedforest"
LIBRARIES = (OURS, "LightGBM", "XGBoost", "ONNX Runtime", "oneDAL", "TL2cgen", "lleaves")
N_ROWS = 100_000
ROUNDS = 8
TURN_SECONDS = 0.06  # a scorer's share of one round
LIMIT_SECONDS = 4  # a scorer that has used this much at one batch size sits out the remaining rounds


def measure(ways: list[Way], rows: np.ndarray, batch: int) -> list[np.ndarray]:
    """Each way's calls, in µs a row. The ways take turns, so a noisy moment can't fall on one alone."""
    typed = {dtype: rows.astype(dtype, copy=False) for dtype in {way.dtype for way in ways}}
    starts = [cycle(range(0, len(rows) - batch + 1, batch)) for _ in ways]
    seconds: list[list[float]] = [[] for _ in ways]
    for _ in range(ROUNDS):
        for way, start, calls in zip(ways, starts, seconds, strict=True):
            if sum(calls) < LIMIT_SECONDS:
                calls += take_turn(way, typed[way.dtype], start, batch)
    return [np.array(calls) * 1e6 / batch for calls in seconds]


def take_turn(way: Way, rows: np.ndarray, starts: Iterator[int], batch: int) -> list[float]:
    calls, clock = [], time.perf_counter
    deadline = clock() + TURN_SECONDS
    while clock() < deadline:
        start = next(starts)
        piece = rows[start : start + batch]
        before = clock()
        way.score(piece)
        calls.append(clock() - before)
    return calls[len(calls) // 5 :]  # the first calls refill the caches that the other scorers emptied


def checked_ways(forest: Forest, model: Path, rows: np.ndarray, options: argparse.Namespace) -> list[Way]:
    """Every way to score the model, each shown to give LightGBM's scores."""
    booster = lgb.Booster(model_file=model)
    ways = [
        Way(OURS, forest.predict),
        *forest_peers.lightgbm_ways(booster),
        *forest_peers.xgboost_ways(forest.nodes),
        *forest_peers.onnx_ways(forest.nodes),
        *forest_peers.onedal_ways(booster),
    ]
    sample = rows[-5000:]
    # Unquantised code wins only on small forests; at 678 x 128 it is over twice as slow.
    for peer in ("tl2cgen-quantized", "tl2cgen") if len(forest.nodes.left) < 50_000 else ("tl2cgen-quantized",):
        if library := forest_peers.compiled(peer, model, sample, options.tl2cgen):
            ways += forest_peers.tl2cgen_ways(library, quantized=peer != "tl2cgen")
    if library := forest_peers.compiled("lleaves", model, sample, options.lleaves):
        ways += forest_peers.lleaves_ways(library)

    expected = booster.predict(rows[:1000], raw_score=True, num_threads=1)
    for way in ways:
        for size in (1,) if way.one_row_only else (1, 16, 1000):
            pieces = np.split(rows[: max(size, 160)].astype(way.dtype), max(1, 160 // size))
            scores = np.concatenate([way.score(piece).flatten() for piece in pieces])
            np.testing.assert_allclose(scores, expected[: len(scores)], rtol=0, atol=2e-5, err_msg=way.library)
    return ways


def compare(name: str, ways: list[Way], rows: np.ndarray, batch: int) -> list[str]:
    ways = [way for way in ways if batch == 1 or not way.one_row_only]
    best: dict[str, tuple[float, float]] = {}
    for way, calls in zip(ways, measure(ways, rows, batch), strict=True):
        best[way.library] = min(best.get(way.library, (np.inf, np.inf)), tuple(np.percentile(calls, [50, 99])))
    lead = min(p50 for library, (p50, _) in best.items() if library != OURS) / best[OURS][0]
    cells = [" / ".join(map(figure, best[library])) if library in best else "-" for library in LIBRARIES]
    return [name, f"{batch:,}", *cells, f"{lead:.1f}x"]


def compare_threads(name: str, forest: Forest, rows: np.ndarray, batch: int) -> list[str]:
    ways = [Way(OURS, partial(forest.predict, threads=threads)) for threads in (1, 2)]
    one, two = map(np.median, measure(ways, rows, batch))
    return [name, f"{batch:,}", figure(one), figure(two), f"{one / two:.2f}x"]


def figure(value: float) -> str:
    return f"{value:.3g}" if value < 999 else f"{value:,.0f}"


def print_row(cells: list[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a folder that keeps trained models and compiled peers")
    parser.add_argument("--data", type=Path, help=f"a folder with the sets {', '.join(forest_models.DATA_SETS)}")
    for peer in ("tl2cgen", "lleaves"):
        parser.add_argument(f"--{peer}", metavar="PYTHON", help=f"compile absent {peer} models with this interpreter")
    parser.add_argument("--forests", nargs="+", choices=[*forest_models.SHAPES, *forest_models.DATA_SETS])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16, 100, 1000, N_ROWS])
    parser.add_argument("--threads", action="store_true", help="compare one thread with two, without peers")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)

    header = ["forest", "batch", *(("one thread", "two threads") if options.threads else LIBRARIES), "speed-up"]
    print_row(header)
    print_row(["---"] * len(header))
    for name in options.forests or [*forest_models.SHAPES, *(forest_models.DATA_SETS if options.data else ())]:
        model = forest_models.model_file(name, options.work.resolve(), options.data)
        forest = Forest.from_lightgbm(lgb.Booster(model_file=model))
        rows = forest_models.scoring_rows(name, N_ROWS, options.data)
        ways = [] if options.threads else checked_ways(forest, model, rows, options)
        for batch in options.batches:
            print_row(
                compare_threads(name, forest, rows, batch) if options.threads else compare(name, ways, rows, batch)
            )


if __name__ == "__main__":
    main()
