"""The files in cluster/, and what `submit` refuses before it starts a job."""

import copy
import json
import re
import shlex
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.metadata import version
from pathlib import Path

import kubernetes_validate
import pytest
import typer
import yaml

from embedforest import InputError, cli
from embedforest.errors import RunError
from embedforest.jobs.job import problems_of
from embedforest.jobs.shipment import pack
from embedforest.jobs.submit import Job, submit
from embedforest.spec import load_pipeline
from tests.conftest import free_port

ROOT = Path(__file__).parents[2]
PAPER = load_pipeline(ROOT / "pipelines/paper-1b.yaml")


def documents(name):
    return list(yaml.safe_load_all((ROOT / "cluster" / name).read_text()))


def check_sizes(node_types):
    """The paper's GPUs, and a forest node for each worker with more CPUs than any other."""
    network, forest = node_types["network"], node_types["forest"]
    assert network["min_workers"] * network["resources"]["GPU"] == PAPER.network.workers
    assert forest["min_workers"] == PAPER.forest.workers
    assert forest["resources"]["CPU"] > network["resources"]["CPU"]


def test_the_launcher_file_fits_rays_schema():
    from ray.autoscaler._private.util import prepare_config, validate_config

    (config,) = documents("ray-aws.yaml")
    validate_config(prepare_config(copy.deepcopy(config)))
    check_sizes(config["available_node_types"])
    assert all(group["node_config"]["ImageId"] for group in config["available_node_types"].values())
    assert "NVIDIA_VISIBLE_DEVICES=all" in config["available_node_types"]["network"]["docker"]["worker_run_options"][0]
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]


def test_the_kuberay_jobs_fit_the_schemas_of_kubernetes_and_of_rays_autoscaler():
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

    (job,), (scheduled,) = map(documents, ("kuberay/job.yaml", "kuberay/scheduled-job.yaml"))
    job, tick = job["spec"], scheduled["spec"]["jobTemplate"]
    assert job | {"entrypoint": tick["entrypoint"], "activeDeadlineSeconds": tick["activeDeadlineSeconds"]} == tick
    assert (1 + tick["backoffLimit"]) * (tick["activeDeadlineSeconds"] + tick["ttlSecondsAfterFinished"]) < 86_400
    for _, name, *arguments in (shlex.split(each["entrypoint"]) for each in (job, tick)):
        typer.main.get_command(cli.app).commands[name].make_context(name, arguments)

    cluster, access = job["rayClusterSpec"], documents("kuberay/access.yaml")
    groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    templates = [job["submitterPodTemplate"], *(group["template"] for group in groups)]
    for document in access + [{"apiVersion": "v1", "kind": "Pod", **template} for template in templates]:
        kubernetes_validate.validate(document, "1.33", strict=True)
    derived = _derive_autoscaling_config_from_ray_cr({"metadata": {"name": "a", "namespace": "b"}, "spec": cluster})
    check_sizes(derived["available_node_types"])
    assert f"ray=={cluster['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()
    assert all(
        template["metadata"]["labels"] == access[1]["spec"]["podSelector"]["matchLabels"] for template in templates
    )


def test_the_image_is_built_from_files_that_exist():
    copied = re.findall(r"^COPY (.+) \S+$", (ROOT / "cluster/Dockerfile").read_text(), re.MULTILINE)
    assert all((ROOT / name).exists() for names in copied for name in names.split())


@pytest.fixture
def jobs_api(monkeypatch):
    """A stand-in for a remote cluster behind a forwarded port. Yields its address and its answers by path."""
    answers = {
        "/api/version": {"ray_version": version("ray")},
        "/api/v0/nodes": {"data": {"result": {"result": [{"node_ip": "192.0.2.1", "state": "ALIVE"}]}}},
    }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(self.path.startswith("/api/packages/") or answers.get(self.path.partition("?")[0]))

        def do_POST(self):
            job = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            answers[f"/api/jobs/{job['submission_id']}"] = job | {"status": "FAILED", "driver_exit_code": 3}
            self.reply(dict.fromkeys(("job_id", "submission_id"), job["submission_id"]))

        def reply(self, answer):
            self.send_response(401 if self.headers["Authorization"] != "Bearer sesame" else 200 if answer else 404)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    monkeypatch.setenv("RAY_AUTH_TOKEN", "sesame")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}", answers
        server.shutdown()


def test_submit_names_what_it_refuses(jobs_api, monkeypatch):
    (address, answers), job = jobs_api, Job(str(ROOT / "pipelines/search-clicks.yaml"))
    with pytest.raises(InputError, match=r"data\.test is /data/test; --out is /runs/first"):
        submit(job._replace(overrides=["data.test=/data/test"], out="/runs/first"), address)
    with pytest.raises(InputError, match="without credentials") as refusal:
        submit(job, address.replace("//", "//ann:hunter2@"))
    assert "hunter2" not in str(refusal.value)
    with pytest.raises(RunError, match="doesn't answer"):
        submit(job, f"http://127.0.0.1:{free_port()}")
    answers["/api/version"] = {"ray_version": "2.9.3"}
    with pytest.raises(InputError, match=f"runs Ray 2.9.3, but this machine has Ray {version('ray')}"):
        submit(job, address)
    monkeypatch.setenv("RAY_AUTH_TOKEN", "wrong")
    with pytest.raises(InputError, match="refused the token"):
        submit(job, address)


def test_a_known_job_id_is_followed_and_starts_no_other(jobs_api, capsys):
    address, answers = jobs_api
    answers["/api/jobs/monday"] = {"status": "SUCCEEDED"}
    answers["/api/jobs/monday/logs"] = {"logs": "one\ntwo\n"}
    before = set(answers)
    assert submit(Job(str(ROOT / "pipelines/search-clicks.yaml")), address, "monday") == 0
    assert (capsys.readouterr().out, set(answers)) == ("one\ntwo\n", before)


def test_a_failed_or_stopped_job_id_is_started_again(jobs_api, capsys):
    (address, answers), job = jobs_api, Job(str(ROOT / "pipelines/search-clicks.yaml"))
    answers["/api/jobs/monday"] = {"status": "STOPPED"}
    assert submit(job, address, "monday") == 3  # the stand-in fails every job
    assert submit(job, address, "monday", detach=True) == 0
    assert capsys.readouterr().out == "monday-attempt-3\n"
    second, third = (answers[f"/api/jobs/monday-attempt-{number}"] for number in (2, 3))
    assert second["entrypoint"] == third["entrypoint"]  # one --out, so the finished stages are reused


def test_a_shipment_holds_no_password_and_checks_the_node(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "https://ann:hunter2@mlflow.example")
    pack(tmp_path / "job.zip", PAPER, {"data.train": f"{tmp_path}/*/a.parquet"}, same_machine=False)
    with zipfile.ZipFile(tmp_path / "job.zip") as archive:
        job = json.loads(archive.read("job.json"))
        assert load_pipeline(yaml.safe_load(archive.read("pipeline.yaml"))) == PAPER
        assert "embedforest/cli.py" in archive.namelist()
    assert job["defaults"]["MLFLOW_TRACKING_URI"] == "https://mlflow.example"
    assert problems_of(job) == []
    job |= {"python": ">=4", "requirements": ["numpy<1", "absent>=1"], "local_folders": {"--out": "/nowhere"}}
    found = " ".join(problems_of(job))
    for problem in (
        "python>=4",
        f"numpy<1, but the cluster has {version('numpy')}",
        "has none",
        "--out is in /nowhere",
    ):
        assert problem in found
