"""A LightGBM worker whose port another socket takes just after it was chosen, on the first attempt."""

import socket
from unittest import mock

import numpy as np

from embedforest.forests import lightgbm_engine
from embedforest.forests.boosting import CodePart, CodeRows, ForestJob, fit_forest
from embedforest.tasks.metrics import Truth
from embedforest.tasks.target import Target


def grow(marker, gang):
    choose, held = lightgbm_engine._network_params, []

    def choose_and_take(gang):
        params = choose(gang)
        if gang.rank == 1 and not marker.exists():
            marker.touch()
            held.append(socket.create_server((gang.host, params["local_listen_port"])))
        return params

    codes = np.random.default_rng(gang.rank).integers(255, size=(2_000, 1), dtype=np.uint8)
    truth = Truth((codes[:, 0] > 99).astype(np.float32), np.ones(2_000, np.float32), np.arange(2_000))
    rows = CodeRows([CodePart(2_000, lambda: codes)], truth, np.zeros((2_000, 1), np.float32))
    job = ForestJob("", "lightgbm", Target("binary", ["0", "1"]), rows, rows, np.full(1, 255), {}, 5, 5, 0)
    with mock.patch.object(lightgbm_engine, "_network_params", choose_and_take):
        return fit_forest(job, gang)[0].n_trees
