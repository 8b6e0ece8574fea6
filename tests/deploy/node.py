"""Stands in for a kubelet: runs a rendered pod's one container with the real binaries.

The pod has its own address and name, user, read-only root and volumes, and the command is its
process 1. Where cgroups can be made it also has its memory limit.
"""

import base64
import http.client
import itertools
import re
import socket
import ssl
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import psutil

from tests.deploy.cgroup import memory_cgroup, why_no_cgroups
from tests.deploy.chart import Object, Release
from tests.deploy.network import ClusterDns
from tests.e2e.choices import DEADLINE_SECONDS
from tests.e2e.server import HttpReply, Metrics, _exchange, wait_for
from tests.e2e.workers.partition import host

_host_numbers = itertools.count()


def bytes_in(quantity: str) -> int:
    return int(quantity[:-2]) << {"Mi": 20, "Gi": 30}[quantity[-2:]]


class Node:
    """`secrets` are those that the user made. `stack` holds the pods until it is closed."""

    def __init__(self, build_dir: Path, folder: Path, stack: ExitStack) -> None:
        self.programs = build_dir / "bin"
        self.folder = folder
        self.stack = stack
        self.secrets: dict[str, Mapping[str, bytes]] = {}
        self.dns = stack.enter_context(closing(ClusterDns(folder)))

    def start(self, release: Release) -> list["Pod"]:
        """Starts one replica."""
        if "Secret" in release.kinds:
            secret = release["Secret"]
            entries = {key: base64.b64decode(text) for key, text in secret["data"].items()}
            self.secrets[secret["metadata"]["name"]] = entries
        return [Pod(self, manifest) for manifest in release.pods]

    def install(self, release: Release) -> list["Pod"]:
        """Also waits until all its pods pass their probes."""
        pods = self.start(release)
        for pod in pods:
            pod.wait_until_ready()
        return pods


class Pod:
    def __init__(self, node: Node, manifest: Object) -> None:
        self.manifest = manifest
        self.name = manifest["metadata"]["name"]
        self._node = node
        self._spec = manifest["spec"]
        (self._container,) = self._spec["containers"]

        number = next(_host_numbers)
        self.address = f"192.0.2.{10 + number}"
        self._folder = node.folder / f"{self.name}.{number}"
        self._folder.mkdir()
        if "subdomain" in self._spec:
            node.dns.publish(self.name, self._spec["subdomain"], self.address)

        launcher = list(node.stack.enter_context(host(number)))
        if not why_no_cgroups():
            limit = bytes_in(self._container["resources"]["limits"]["memory"])
            launcher += node.stack.enter_context(memory_cgroup(limit)).launcher
        env = self._environment()
        command = [_expand(word, env) for word in self._container["command"]]
        command += [_expand(word, env) for word in self._container["args"]]
        with (self._folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [*launcher, *self._sandbox(), *command],
                env={"PATH": "/usr/local/bin:/usr/bin:/bin", **env},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        node.stack.callback(lambda: print(f"{self.name}:\n{self.log()}", file=sys.stderr))
        node.stack.callback(self.kill)

    def log(self) -> str:
        return (self._folder / "log").read_text()

    def port(self, name: str) -> int:
        return next(int(p["containerPort"]) for p in self._container["ports"] if p["name"] == name)

    @property
    def grpc_address(self) -> str:
        return f"{self.address}:{self.port('grpc')}"

    def call(
        self, path: str, body: str | None = None, key: str = "", tls: ssl.SSLContext | None = None
    ) -> HttpReply:
        """A POST if it has a body."""
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        method, data = ("GET", None) if body is None else ("POST", body.encode())
        connection = self._connect(self.port("http"), tls, DEADLINE_SECONDS)
        return _exchange(connection, method, path, data, headers)

    def status(self) -> Any:
        return self.call("/status").json()

    def metrics(self) -> Metrics:
        return Metrics(self.call("/metrics").body.decode())

    def passes(self, kind: str) -> bool:
        """Makes the "startup", "readiness" or "liveness" probe once."""
        assert self.process.poll() is None, f"{self.name} exited with {self.process.returncode}"
        probe = self._container[f"{kind}Probe"]
        timeout = probe.get("timeoutSeconds", 1)
        try:
            if "tcpSocket" in probe:
                address = (self.address, self.port(probe["tcpSocket"]["port"]))
                with closing(socket.create_connection(address, timeout)):
                    return True
            if "exec" in probe:
                program, *arguments = probe["exec"]["command"]
                inside = ["nsenter", f"--net=/proc/{self.process.pid}/ns/net"]
                command = [*inside, self._node.programs / program, *arguments]
                return subprocess.run(command, timeout=timeout).returncode == 0
            get = probe["httpGet"]
            # A kubelet neither checks a certificate nor has one.
            tls = ssl._create_unverified_context() if get["scheme"] == "HTTPS" else None
            connection = self._connect(self.port(get["port"]), tls, timeout)
            return 200 <= _exchange(connection, "GET", get["path"], None, {}).status < 400
        except (OSError, subprocess.TimeoutExpired):
            return False

    def wait_until_ready(self) -> None:
        wait_for(lambda: self.passes("startup"), f"{self.name} to start")
        wait_for(lambda: self.passes("readiness"), f"{self.name} to be ready")
        assert self.passes("liveness")

    def main_process(self) -> psutil.Process:
        (main,) = psutil.Process(self.process.pid).children()
        return main

    def terminate(self) -> None:
        """Runs the preStop hook and sends SIGTERM."""
        hook = self._container.get("lifecycle", {}).get("preStop")
        time.sleep(hook["sleep"]["seconds"] if hook else 0)
        self.main_process().terminate()

    def exit_status(self) -> int:
        return self.process.wait(DEADLINE_SECONDS)

    def kill(self) -> None:
        if self.process.poll() is None:
            for process_1 in psutil.Process(self.process.pid).children():
                process_1.kill()
        self.process.wait()

    def _connect(
        self, port: int, tls: ssl.SSLContext | None, timeout: float
    ) -> http.client.HTTPConnection:
        if tls:
            return http.client.HTTPSConnection(self.address, port, timeout=timeout, context=tls)
        return http.client.HTTPConnection(self.address, port, timeout=timeout)

    def _environment(self) -> dict[str, str]:
        fields = {"metadata.name": self.name, "status.podIP": self.address}
        env = {}
        for variable in self._container["env"]:
            match variable.get("valueFrom"):
                case {"fieldRef": {"fieldPath": path}}:
                    value = fields[path]
                case {"secretKeyRef": {"name": name, "key": key}}:
                    value = self._node.secrets[name][key].decode()
                case _:
                    value = variable["value"]
            env[variable["name"]] = value
        return env

    def _sandbox(self) -> list[str]:
        user = self._spec["securityContext"]
        words: list[object] = ["bwrap", "--unshare-user", "--unshare-pid", "--as-pid-1"]
        words += ["--uid", user["runAsUser"], "--gid", user["runAsGroup"]]
        for folder in ("/usr", "/bin", "/lib", "/lib64", "/sys", "/etc/alternatives"):
            words += ["--ro-bind-try", folder, folder]
        words += ["--ro-bind", self._node.programs, "/usr/local/bin", "--proc", "/proc"]
        words += ["--ro-bind", self._node.dns.resolv_conf, "/etc/resolv.conf"]
        words += ["--dev", "/dev", "--chdir", "/"]
        volumes = {volume["name"]: volume for volume in self._spec["volumes"]}
        for mount in self._container["volumeMounts"]:
            words += [*self._source(volumes[mount["name"]], mount), mount["mountPath"]]
        if self._container["securityContext"]["readOnlyRootFilesystem"]:
            words += ["--remount-ro", "/"]
        return list(map(str, words))

    def _source(self, volume: Object, mount: Object) -> list[object]:
        folder = self._folder / volume["name"]
        match volume:
            case {"emptyDir": {"medium": "Memory", "sizeLimit": size}}:
                return ["--size", bytes_in(size), "--tmpfs"]
            case {"hostPath": {"path": path}}:
                folder = Path(path)
            case {"persistentVolumeClaim": {"claimName": name}}:
                folder = self._node.folder / name
            case {"secret": source}:
                entries = self._node.secrets[source["secretName"]]
                folder.mkdir()
                for item in source.get("items", [{"key": key, "path": key} for key in entries]):
                    (folder / item["path"]).write_bytes(entries[item["key"]])
            case _:
                assert volume["emptyDir"] == {}
        folder.mkdir(exist_ok=True)
        return ["--ro-bind" if mount.get("readOnly") else "--bind", folder]


def _expand(word: str, env: Mapping[str, str]) -> str:
    """Kubernetes replaces $(NAME) if there is such a variable, and makes $$ into $."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: env.get(m[1], m[0]) if m[1] else "$", word)
