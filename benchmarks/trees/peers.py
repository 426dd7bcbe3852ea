"""The other scorers, each on one thread and called in the fastest ways it offers."""

import ctypes
import json
import os
import signal
import subprocess
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import lightgbm as lgb
import numpy as np

from embedforest.trees import Nodes
from embedforest.trees.keys import round_down

COMPILE_SECONDS = 900
FLOAT32 = np.dtype(np.float32)


class Way(NamedTuple):
    """One way to get raw scores from one library. Rows are converted to `dtype` before the clock starts."""

    library: str
    score: Callable[[np.ndarray], np.ndarray]
    dtype: type = np.float32
    one_row_only: bool = False


def _address(array: np.ndarray) -> object:
    return ctypes.byref(ctypes.c_char.from_buffer(array))  # a third of the cost of `array.ctypes`


def lightgbm_ways(booster: lgb.Booster) -> list[Way]:
    library, config, score = lgb.basic._LIB, ctypes.c_void_p(), np.empty(1)
    raw_score, float32 = 1, 0
    library.LGBM_BoosterPredictForMatSingleRowFastInit(
        booster._handle, raw_score, 0, -1, float32, booster.num_feature(), b"num_threads=1", ctypes.byref(config)
    )
    outputs = ctypes.byref(ctypes.c_int64()), _address(score)

    def one_row(rows: np.ndarray) -> np.ndarray:
        library.LGBM_BoosterPredictForMatSingleRowFast(config, _address(rows), *outputs)
        return score

    return [
        Way("LightGBM", lambda rows: booster.predict(rows, raw_score=True, num_threads=1)),
        Way("LightGBM", one_row, one_row_only=True),
    ]


def xgboost_ways(nodes: Nodes) -> list[Way]:
    """The same trees, written into a model that XGBoost trained for as many rounds."""
    import xgboost as xgb

    blank = xgb.DMatrix(np.zeros((1, nodes.n_columns)), [0])
    model = json.loads(xgb.train({"base_score": 0, "nthread": 1}, blank, len(nodes.output)).save_raw("json"))
    condition = np.where(
        nodes.left < 0, nodes.value, np.nextafter(round_down(nodes.threshold, FLOAT32), np.float32(np.inf))
    )
    for index, tree in enumerate(model["learner"]["gradient_booster"]["model"]["trees"]):
        span = slice(nodes.start[index], nodes.start[index + 1])
        left = nodes.left[span]
        fields = {
            "left_children": left,
            "right_children": np.where(left < 0, -1, left + 1),
            "parents": np.append(2**31 - 1, np.repeat(np.flatnonzero(left >= 0), 2)),
            "split_indices": np.maximum(nodes.feature[span], 0),
            "split_conditions": condition[span],
            "split_type": 0 * left,
            "default_left": 1 - nodes.missing[span],
            "base_weights": nodes.value[span],
            "loss_changes": nodes.gain[span],
            "sum_hessian": nodes.cover[span],
        }
        tree.update({name: array.tolist() for name, array in fields.items()})
        tree["tree_param"]["num_nodes"] = str(len(left))
    booster = xgb.Booster({"nthread": 1}, model_file=bytearray(json.dumps(model), "ascii"))
    return [Way("XGBoost", lambda rows: booster.inplace_predict(rows, predict_type="margin", validate_features=False))]


def onnx_ways(nodes: Nodes) -> list[Way]:
    import onnxruntime
    from onnx import TensorProto, helper

    tree = np.repeat(np.arange(len(nodes.output)), np.diff(nodes.start))
    node, is_leaf = np.arange(len(tree)) - nodes.start[tree], nodes.left < 0
    fields = {
        "nodes_treeids": tree,
        "nodes_nodeids": node,
        "nodes_featureids": np.maximum(nodes.feature, 0),
        "nodes_modes": np.where(is_leaf, "LEAF", "BRANCH_LEQ"),
        "nodes_values": round_down(nodes.threshold, FLOAT32),
        "nodes_truenodeids": np.maximum(nodes.left, 0),
        "nodes_falsenodeids": nodes.left + 1,
        "target_treeids": tree[is_leaf],
        "target_nodeids": node[is_leaf],
        "target_ids": 0 * node[is_leaf],
        "target_weights": nodes.value[is_leaf],
    }
    attributes = {name: array.tolist() for name, array in fields.items()}
    graph = helper.make_graph(
        [helper.make_node("TreeEnsembleRegressor", ["X"], ["y"], domain="ai.onnx.ml", n_targets=1, **attributes)],
        "forest",
        [helper.make_tensor_value_info("X", TensorProto.FLOAT, [None, nodes.n_columns])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [None, 1])],
    )
    operators = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 3)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    model = helper.make_model(graph, opset_imports=operators, ir_version=8).SerializeToString()
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return [Way("ONNX Runtime", lambda rows: session.run(["y"], {"X": rows})[0])]


def onedal_ways(booster: lgb.Booster) -> list[Way]:
    """As a regression, for raw scores, and through the algorithm object beneath the scikit-learn wrapper."""
    import daal4py

    daal4py.daalinit(1)
    regression = lgb.Booster(model_str=booster.model_to_string().replace("binary sigmoid:1", "regression"))
    model = daal4py.mb.convert_model(regression).daal_model_
    # An algorithm object keeps its result's shape, so each batch size reuses its own.
    algorithms = defaultdict(lambda: daal4py.gbt_regression_prediction(fptype="float"))
    return [Way("oneDAL", lambda rows: algorithms[len(rows)].compute(rows, model).prediction)]


def compiled(peer: str, model: Path, sample: np.ndarray, python: str | None) -> Path | None:
    """The peer's library for a model. Given an interpreter, compile it, unless a model no larger ran out of time."""
    library, marker = model.with_suffix(f".{peer}.so"), model.with_suffix(f".{peer}.too-slow")
    given_up = [path.with_suffix("").with_suffix(".txt") for path in model.parent.glob(f"*.{peer}.too-slow")]
    if python and not library.exists() and all(model.stat().st_size < other.stat().st_size for other in given_up):
        np.save(model.with_suffix(".sample.npy"), sample)
        script = Path(__file__).with_name("compile.py")
        command = [python, script, peer, model, model.with_suffix(".sample.npy"), library]
        with subprocess.Popen(command, start_new_session=True) as process:
            try:
                if process.wait(COMPILE_SECONDS):
                    raise subprocess.CalledProcessError(process.returncode, command)
            except subprocess.TimeoutExpired:
                marker.touch()
            finally:
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)  # with the C compiler it started
    return library if library.exists() else None


def tl2cgen_ways(library: Path, quantized: bool) -> list[Way]:
    import tl2cgen

    predictor, predict, score = tl2cgen.Predictor(library, nthread=1), ctypes.CDLL(library).predict, np.empty(1)
    output = _address(score)

    def one_row(rows: np.ndarray) -> np.ndarray:
        score[0] = 0
        predict(_address(rows.copy() if quantized else rows), 1, output)  # quantising overwrites the row
        return score

    return [
        Way("TL2cgen", lambda rows: predictor.predict(tl2cgen.DMatrix(rows), pred_margin=True), np.float64),
        Way("TL2cgen", one_row, np.float64, one_row_only=True),
    ]


def lleaves_ways(library: Path) -> list[Way]:
    """The compiled function itself, without the checks that lleaves' `predict` makes first."""
    forest_root = ctypes.CDLL(library).forest_root

    def score(rows: np.ndarray) -> np.ndarray:
        scores = np.zeros(len(rows))
        forest_root(_address(rows), _address(scores), 0, len(rows))
        return scores

    return [Way("lleaves", score, np.float64)]
