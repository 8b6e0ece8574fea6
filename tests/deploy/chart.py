"""Renders the Helm chart."""

import json
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from tests.conftest import REPOSITORY

DEPLOY = REPOSITORY / "deploy"
CHART = DEPLOY / "helm" / "cistern"
NAMESPACE = "models"

Object = dict[str, Any]


def run(*command: object, stdin: str = "") -> str:
    """Returns its output. A failure raises RuntimeError, with what it said."""
    result = subprocess.run(list(map(str, command)), input=stdin, capture_output=True, text=True)
    if result.returncode != 0:
        raise RuntimeError(result.stdout + result.stderr)
    return result.stdout


def helm(*words: object, values: Mapping[str, Any]) -> str:
    """Supplies the one value that has no default."""
    stdin = json.dumps({"image": {"repository": "cistern"}, **values})
    return run("helm", *words, CHART, "--namespace", NAMESPACE, "--values", "-", stdin=stdin)


def load(path: Path) -> Any:
    return yaml.safe_load(path.read_text())


def selects(selector: Mapping[str, str], thing: Object) -> bool:
    return bool(selector.items() <= thing["metadata"]["labels"].items())


class Release:
    """What `helm install` would make. It has at most one object of a kind: `release["Service"]`."""

    def __init__(self, values: Mapping[str, Any], name: str = "cistern") -> None:
        text = helm("template", name, values=values)
        self.objects: list[Object] = list(filter(None, yaml.safe_load_all(text)))

    def __getitem__(self, kind: str) -> Object:
        (found,) = (thing for thing in self.objects if thing["kind"] == kind)
        return found

    @property
    def kinds(self) -> set[str]:
        return {thing["kind"] for thing in self.objects}

    @property
    def workload(self) -> Object:
        return self["Deployment" if "Deployment" in self.kinds else "LeaderWorkerSet"]

    @property
    def pods(self) -> list[Object]:
        """Those of the first replica, as its controller makes them. The server's is first."""
        spec, name = self.workload["spec"], self.workload["metadata"]["name"]
        if "Deployment" in self.kinds:
            return [_pod(spec["template"], f"{name}-0")]
        group = spec["leaderWorkerTemplate"]
        workers = [f"{name}-0-{index}" for index in range(1, group["size"])]
        return [
            _pod(group["leaderTemplate"], f"{name}-0", subdomain=name),
            *(_pod(group["workerTemplate"], worker, subdomain=name) for worker in workers),
        ]


def _pod(template: Object, name: str, **spec: str) -> Object:
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {**template["metadata"], "name": name, "namespace": NAMESPACE},
        "spec": {**template["spec"], "hostname": name, **spec},
    }
