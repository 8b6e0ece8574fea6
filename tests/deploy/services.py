"""The real kube-apiserver and Prometheus, on this network namespace's loopback."""

import json
import subprocess
import sys
import urllib.parse
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tests.deploy.chart import run
from tests.deploy.network import NODE_ADDRESS
from tests.e2e.server import wait_for

_TOKEN = "only-for-tests"
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def _running(folder: Path, program: str, flags: dict[str, object]) -> Iterator[None]:
    log_path = folder / f"{program}.log"
    command = [program, *(f"--{name}={value}" for name, value in flags.items())]
    with log_path.open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            yield
        except BaseException:
            print(log_path.read_text()[-3000:], file=sys.stderr)
            raise
        finally:
            process.kill()


@contextmanager
def api_server(folder: Path) -> Iterator[Path]:
    """Yields a kubeconfig. There are no controllers, so nothing that it is given ever runs."""
    key, tokens, config = folder / "accounts.key", folder / "tokens.csv", folder / "kubeconfig"
    run("openssl", "genrsa", "-out", key, 2048)
    tokens.write_text(f"{_TOKEN},admin,admin,system:masters\n")
    cluster = {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": True}
    settings = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": _TOKEN}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    config.touch(0o600)
    config.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", **settings}))
    flags = {
        "etcd-servers": "http://127.0.0.1:2379",
        "bind-address": "127.0.0.1",
        "advertise-address": NODE_ADDRESS,
        "cert-dir": folder,
        "token-auth-file": tokens,
        "service-account-issuer": "test",
        "service-account-key-file": key,
        "service-account-signing-key-file": key,
        "service-cluster-ip-range": "198.51.100.0/24",
    }

    def is_ready() -> bool:
        with suppress(RuntimeError):
            return run("kubectl", "--kubeconfig", config, "get", "--raw", "/readyz") == "ok"
        return False

    with (
        _running(folder, "etcd", {"data-dir": folder / "etcd"}),
        _running(folder, "kube-apiserver", flags),
    ):
        wait_for(is_ready, "the API server")
        yield config


@contextmanager
def prometheus(folder: Path, config: object) -> Iterator[None]:
    """Ask it with ask_prometheus."""
    (folder / "prometheus.yaml").write_text(json.dumps(config))
    flags = {
        "config.file": folder / "prometheus.yaml",
        "storage.tsdb.path": folder / "tsdb",
        "web.listen-address": "127.0.0.1:9090",
    }

    def has_scraped() -> bool:
        with suppress(OSError):
            return bool(query("up == 1"))
        return False

    with _running(folder, "prometheus", flags):
        wait_for(has_scraped, "a scrape")
        yield


def ask_prometheus(route: str, **parameters: str) -> Any:
    url = f"http://127.0.0.1:9090/api/v1/{route}?{urllib.parse.urlencode(parameters)}"
    with _OPENER.open(url) as reply:
        return json.load(reply)["data"]


def query(expression: str, at: float | None = None) -> list[float]:
    """The value of each series, at that Unix time or now."""
    answer = ask_prometheus("query", query=expression, **({"time": f"{at:.3f}"} if at else {}))
    return [float(each["value"][1]) for each in answer["result"]]
