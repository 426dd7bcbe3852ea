"""What a job checks of a cluster before any work."""

from dataclasses import replace

import numpy as np
import pytest

from embedforest import spec
from embedforest.errors import InputError
from embedforest.runtime import ray_executor
from embedforest.runtime.executor import NodeKind
from embedforest.sizing.budget import GB, ForestSize
from embedforest.training.node_checks import Probe, check_nodes, library_versions


def test_a_real_node_is_tried_and_its_problems_are_named(tmp_path, monkeypatch):
    with ray_executor.connect(1, 0, on_cluster=False):
        executor = ray_executor.RayExecutor(1, on_cluster=True)
        check_nodes(executor, str(tmp_path), 0)
        assert not list(tmp_path.iterdir())
        unseen = Probe(library_versions() | {"numpy": "0.9"}, f"{tmp_path}/absent", 0)
        ((versions, storage),) = executor.on_each_kind_of_node(unseen, False).values()
        assert "and the driver 0.9" in versions
        assert "doesn't see the files in --out" in storage
        monkeypatch.setattr("embedforest.storage.write_json", lambda *_: None)  # as if the driver's disk were its own
        with pytest.raises(InputError, match=r"A node with \d+ CPUs and 0 GPUs can't train: it doesn't see"):
            check_nodes(executor, str(tmp_path), 0)


def test_a_gpu_node_on_which_torch_has_no_gpu_is_refused_only_by_a_job_that_wants_one(tmp_path):
    import torch

    (marker := tmp_path / "marker").touch()
    probe, kind = Probe(library_versions(), str(marker), 2), NodeKind(8, 4)
    assert any("can't use its GPUs" in problem for problem in probe(kind)) != torch.cuda.is_available()
    assert replace(probe, gpus=0)(kind) == probe(NodeKind(8, 0)) == []


def test_a_job_waits_for_the_nodes_that_the_launcher_was_asked_for(tmp_path, monkeypatch):
    joined = [{}]
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(ray_executor, "_nodes", lambda: joined)
    monkeypatch.setattr(ray_executor.time, "sleep", lambda _: joined.append({}))
    ray_executor.wait_for_launched_nodes()
    assert len(joined) == 1
    groups = "available_node_types: {head: {}, network: {min_workers: 2}, forest: {min_workers: 3}}"
    (tmp_path / ray_executor.LAUNCHER_FILE).write_text(groups)
    ray_executor.wait_for_launched_nodes()
    assert len(joined) == 6


def test_xgboost_on_a_gpu_must_fit_its_host():
    settings = spec.Forest(engine="xgboost", xgboost={"device": "cuda"})
    size = ForestSize(settings, "xgboost", 10**8, 10**5, 10**5, np.full(100, 255), 1)
    assert size.fit(40 * GB).rows == 10**8
    with pytest.raises(InputError, match=r"use \d+ forest\.workers"):
        size.fit(16 * GB)
