"""Other ways to serve the same model."""

import dataclasses
import os
import signal
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress

import lightgbm
import numpy as np
import torch
from sklearn.feature_extraction.text import HashingVectorizer


class _Runtime:
    def __init__(self, layers, function):
        self.weights, self.gate, self.function = layers.weights, layers.gate, function

    def __call__(self, stack):
        return self.function(stack)


def network_runtimes(baseline):
    """Deep Crossing behind our featuriser, with its residual units run by NumPy, torch and ONNX Runtime."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    layers = baseline.layers
    weights, biases = ([torch.from_numpy(array) for array in arrays] for arrays in layers[:2])
    torch.set_num_threads(1)

    @torch.inference_mode()
    def with_torch(stack):
        stack = torch.from_numpy(stack)
        for at in range(0, len(weights) - 1, 2):
            inner = torch.addmm(biases[at], stack, weights[at]).relu_()
            stack = torch.addmm(biases[at + 1], inner, weights[at + 1]).add_(stack)
        return torch.addmm(biases[-1], stack, weights[-1]).numpy()

    nodes, last = [], len(weights) - 1
    for at in range(0, last, 2):
        nodes += [
            helper.make_node("Gemm", [f"stack{at}", f"w{at}", f"b{at}"], [f"down{at}"]),
            helper.make_node("Relu", [f"down{at}"], [f"inner{at}"]),
            helper.make_node("Gemm", [f"inner{at}", f"w{at + 1}", f"b{at + 1}"], [f"up{at}"]),
            helper.make_node("Add", [f"stack{at}", f"up{at}"], [f"stack{at + 2}"]),
        ]
    nodes.append(helper.make_node("Gemm", [f"stack{last}", f"w{last}", f"b{last}"], ["score"]))
    constants = [
        numpy_helper.from_array(array, f"{kind}{at}")
        for kind, arrays in zip("wb", layers[:2], strict=True)
        for at, array in enumerate(arrays)
    ]
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, None])] for name in ("stack0", "score")]
    graph = helper.make_graph(nodes, "deep_crossing", *ends, constants)
    onnx_model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(onnx_model.SerializeToString(), options)
    others = {"torch": with_torch, "ONNX Runtime": lambda stack: session.run(None, {"stack0": stack})[0]}
    return {"NumPy": baseline} | {
        name: dataclasses.replace(baseline, layers=_Runtime(layers, function)) for name, function in others.items()
    }


def as_lightgbm(forest):
    """Our trees in LightGBM's text format."""
    nodes, trees = forest.nodes, []
    for number, (begin, end) in enumerate(zip(nodes.start[:-1], nodes.start[1:], strict=True)):
        left = nodes.left[begin:end]
        split = left >= 0
        place = np.where(split, np.cumsum(split) - 1, -np.cumsum(~split))
        lines = {
            "num_leaves": [(~split).sum()],
            "num_cat": [0],
            "split_feature": nodes.feature[begin:end][split],
            "threshold": nodes.threshold[begin:end][split],
            "decision_type": np.zeros(split.sum(), int),
            "left_child": place[left[split]],
            "right_child": place[left[split] + 1],
            "leaf_value": nodes.value[begin:end][~split],
        }
        trees.append(f"Tree={number}\n" + "".join(f"{k}={' '.join(map(str, v))}\n" for k, v in lines.items()))
    columns = range(forest.n_columns)
    header = f"tree\nversion=v4\nnum_class=1\nnum_tree_per_iteration=1\nlabel_index=0\nmax_feature_idx={columns[-1]}\n"
    header += f"feature_names={' '.join(f'c{c}' for c in columns)}\nfeature_infos={' '.join('none' for _ in columns)}\n"
    return lightgbm.Booster(model_str="\n".join([header, *trees, "end of trees\n"]))


class StockStack:
    """A paper-shaped model with scikit-learn's hashing, torch's embedding layers and LightGBM's trees.

    It has our weights and trees. Its hash differs from ours and it takes numbers unscaled, so it does the same work
    but doesn't give the same scores.
    """

    def __init__(self, model):
        layer, inputs = model.embedding, model.featuriser.inputs
        n_grams = len(model.featuriser.gram_weights)
        self.texts, self.numbers = inputs.text, inputs.numeric
        self.hashing = HashingVectorizer(
            analyzer="char_wb", ngram_range=(3, 3), n_features=n_grams, alternate_sign=False, dtype=np.float32
        )
        self.tables = [torch.tensor(layer.table[first : first + n_grams]) for first in layer.first_rows]
        self.bias, self.number_weights = torch.tensor(layer.bias), torch.tensor(layer.number_weights)
        self.origin, self.scale = torch.tensor(model.embedding_scale)
        first = model.featuriser.n_columns
        nodes = model.forest.nodes
        shifted = dataclasses.replace(
            nodes, feature=np.where(nodes.feature >= 0, nodes.feature - first, -1).astype("i4")
        )
        self.booster = as_lightgbm(type(model.forest)(shifted))
        linear_weight = sum(term.weight for term in model.terms if term.kind == "linear")
        self.base = model.featuriser.linear_base.item() * linear_weight + nodes.base.item()

    @torch.inference_mode()
    def _score(self, texts, numbers):
        sums = []
        for column, table in zip(texts, self.tables, strict=True):
            grams = self.hashing.transform(column)
            indices, starts, values = map(torch.from_numpy, (grams.indices, grams.indptr[:-1], grams.data))
            sums.append(
                torch.nn.functional.embedding_bag(indices, table, starts, mode="sum", per_sample_weights=values)
            )
        stack = (torch.stack([*sums, torch.from_numpy(numbers) @ self.number_weights], 1) + self.bias).relu_()
        bin_counts = ((stack.flatten(1) - self.origin) * self.scale).numpy()
        raw = self.booster.predict(bin_counts, raw_score=True, num_threads=1, predict_disable_shape_check=True)
        return 1 / (1 + np.exp(-raw - self.base))

    def predict(self, frame):
        return self._score([frame[name] for name in self.texts], frame[self.numbers].to_numpy(np.float32, copy=True))

    def predict_one(self, row):
        return self._score([[row[name]] for name in self.texts], np.array([[row[n] for n in self.numbers]], "f4"))[0]


@contextmanager
def running(command):
    """A server on a free loopback port, which is appended to its command. Yields its URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        url = f"http://127.0.0.1:{(port := probe.getsockname()[1])}"
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen([*command, str(port)], start_new_session=True, **quiet)
    try:
        for _ in range(600):
            with suppress(OSError), urllib.request.urlopen(f"{url}/ping", timeout=5):
                break
            time.sleep(0.2)
        yield url
    finally:
        os.killpg(process.pid, signal.SIGTERM)
        process.wait()
