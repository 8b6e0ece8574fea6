"""The network that pods are on: a bridge, and a DNS server with a cluster's names."""

import signal
import subprocess
from pathlib import Path

from tests.deploy.chart import NAMESPACE
from tests.e2e.server import wait_for
from tests.e2e.workers.partition import ip

NODE_ADDRESS = "192.0.2.1"


def make_bridge() -> None:
    ip("link set lo up")
    ip("link add bridge0 address 02:00:00:00:00:01 type bridge")  # Else it changes with its links.
    ip(f"address add {NODE_ADDRESS}/24 dev bridge0")
    ip("link set bridge0 up")


class ClusterDns:
    def __init__(self, folder: Path) -> None:
        self.resolv_conf = folder / "resolv.conf"
        self.resolv_conf.write_text(
            f"search {NAMESPACE}.svc.cluster.local svc.cluster.local cluster.local\n"
            f"nameserver {NODE_ADDRESS}\noptions ndots:5\n"
        )
        self._addresses: dict[str, str] = {}
        self._hosts = folder / "hosts"
        self._hosts.touch()
        self._log = folder / "dnsmasq.log"
        flags = ["--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--local=/#/"]
        with self._log.open("w") as log:
            command = ["dnsmasq", *flags, f"--addn-hosts={self._hosts}"]
            self._process = subprocess.Popen(command, stderr=log)
        wait_for(self._num_reads, "dnsmasq to start")

    def publish(self, hostname: str, subdomain: str, address: str) -> None:
        self._addresses[f"{hostname}.{subdomain}.{NAMESPACE}.svc.cluster.local"] = address
        self._hosts.write_text("".join(f"{a} {name}\n" for name, a in self._addresses.items()))
        before = self._num_reads()
        self._process.send_signal(signal.SIGHUP)
        wait_for(lambda: self._num_reads() > before, "dnsmasq to read its names")

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def _num_reads(self) -> int:
        assert self._process.poll() is None, self._log.read_text()
        return self._log.read_text().count(f"read {self._hosts}")
