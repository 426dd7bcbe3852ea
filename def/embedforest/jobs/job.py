"""A submitted job's entry point: check this node against what the submitter expects, then run the command.

Until the checks pass it imports only the standard library and `packaging`, which Ray needs too.
"""

import json
import os
import runpy
import sys
from importlib import metadata
from typing import Any

from packaging.requirements import Requirement

JOB_FILE, PIPELINE_FILE = "job.json", "pipeline.yaml"


def problems_of(job: dict[str, Any]) -> list[str]:
    problems = []
    for requirement in map(Requirement, [f"python{job['python']}", *job["requirements"]]):
        try:
            found = sys.version.split()[0] if requirement.name == "python" else metadata.version(requirement.name)
        except metadata.PackageNotFoundError:
            found = None
        if not found or not requirement.specifier.contains(found, prereleases=True):
            wanted = f"{requirement.name}{requirement.specifier}"
            problems.append(f"embedforest needs {wanted}, but the cluster has {found or 'none'}. Rebuild its image.")
    for setting, folder in job["local_folders"].items():
        if not os.path.exists(folder):
            problems.append(f"{setting} is in {folder}, which the cluster doesn't have. Use an s3:// URL.")
    return problems


def main() -> None:
    with open(JOB_FILE) as file:
        job = json.load(file)
    problems = problems_of(job)
    for name, value in job["defaults"].items():
        os.environ.setdefault(name, value)
    if "MLFLOW_TRACKING_URI" not in os.environ:
        lost = "MLFLOW_TRACKING_URI is set neither on the cluster nor to a server where the job was submitted"
        if sys.argv[1] == "retrain":
            problems.append(f"{lost}, so the registry would be lost with the job. Set it.")
        else:
            print(f"{lost}, so the MLflow run will be lost with the job. The model and report.json are kept.")
    if problems:
        sys.exit("\n".join(f"Error: {problem}" for problem in problems))
    runpy.run_module("embedforest", run_name="__main__")


if __name__ == "__main__":
    main()
