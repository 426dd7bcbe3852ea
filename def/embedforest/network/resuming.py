"""Carrying on from an exported network."""

from dataclasses import replace

import numpy as np
import torch

from embedforest.features.embedding import Embedding
from embedforest.model.baseline import DeepLayers
from embedforest.network.deep_crossing import DeepCrossing
from embedforest.network.loop import NetworkJob, fit_model
from embedforest.runtime.worker_group import WorkerGroup


def restore(model: DeepCrossing, layer: Embedding, deep: DeepLayers) -> None:
    """The inverse of `DeepCrossing.export`."""
    base = model.base.numpy()
    linears = [module for module in model.units.modules() if isinstance(module, torch.nn.Linear)] + [model.scoring]
    pairs = [
        (model.table, layer.table),
        (model.bias, layer.bias),
        (model.number_weights, layer.number_weights),
        (model.gate, deep.gate),
        *((each.weight, weights.T) for each, weights in zip(linears, deep.weights, strict=True)),
        *((each.bias, biases) for each, biases in zip(linears[:-1], deep.biases[:-1], strict=True)),
        (model.scoring.bias, deep.biases[-1] - base * (1 - deep.gate)),
    ]
    if model.head is not None:
        learned = layer.bias.size + len(layer.dot_pairs)
        read = np.delete(layer.head_weights, slice(learned, learned + model.unstacked), axis=1)
        pairs += [(model.head.weight, read[:, : model.head.in_features]), (model.head.bias, layer.head_bias - base)]
    with torch.no_grad():
        for tensor, array in pairs:
            tensor.copy_(torch.tensor(array))


def resume_network(
    job: NetworkJob, worker_group: WorkerGroup, layer: Embedding, deep: DeepLayers, frozen: bool
) -> tuple[DeepCrossing, list[float]]:
    """`fit_network` from these weights. If `frozen` it only measures their validation loss."""
    model = DeepCrossing(job.settings, job.layout, job.featuriser)
    restore(model, layer, deep)
    if frozen:
        job = replace(job, settings=job.settings.model_copy(update={"patience": 0}))
    return model, fit_model(model, job, worker_group)
