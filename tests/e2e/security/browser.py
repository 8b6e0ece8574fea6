"""Headless Chromium, confined to loopback, and a site that serves it pages and hears from them."""

import json
import os
import queue
import shutil
import signal
import socket
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, Self

from tests.e2e.choices import DEADLINE_SECONDS
from tests.e2e.ports import reserve_port

# Every name under .example is loopback, and no other name resolves.
RESOLVER_RULES = "MAP *.example 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
FLAGS = (
    "--headless",
    "--no-sandbox",  # It needs privileges that containers lack, and the pages are our own.
    "--log-level=3",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-crash-reporter",
    "--disable-dev-shm-usage",
    "--disable-gpu",
    "--disable-sync",
    f"--host-resolver-rules={RESOLVER_RULES}",
)

# `report(value)` goes to Site.next_report. `instruction()` waits for Site.instruct.
PAGE = """<!doctype html><link rel="icon" href="data:,"><body><script type="module">
const site = "http://127.0.0.1:%d";
const report = (value) => fetch(site, {method: "POST", body: JSON.stringify(value)});
const instruction = async () => (await fetch(site + "/instruction")).json();
try { %s } catch (error) { report({failure: String(error)}); }
</script>"""


class Site:
    """Serves a page that runs `script`. The page talks to `home`, by default this site itself."""

    def __init__(self, script: str = "", home: "Site | None" = None) -> None:
        self._reports: queue.Queue[Any] = queue.Queue()
        self._instructions: queue.Queue[Any] = queue.Queue()
        self._connections: list[socket.socket] = []
        site = self

        class Handler(BaseHTTPRequestHandler):
            def setup(self) -> None:
                super().setup()
                site._connections.append(self.connection)

            def do_GET(self) -> None:
                if self.path == "/instruction":
                    self.reply(json.dumps(site._instructions.get(timeout=DEADLINE_SECONDS)))
                else:
                    self.reply(PAGE % ((home or site).port, script))

            def do_POST(self) -> None:
                site._reports.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
                self.reply("")

            def reply(self, text: str) -> None:
                self.send_response(200)
                self.send_header("Content-Type", "text/html")
                self.send_header("Access-Control-Allow-Origin", "*")
                self.end_headers()
                self.wfile.write(text.encode())

        self._server = ThreadingHTTPServer(("127.0.0.1", reserve_port()), Handler)
        self.port = self._server.server_port

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
        for connection in self._connections:  # A browser opens some before it needs them.
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def instruct(self, value: object) -> None:
        self._instructions.put(value)

    def next_report(self) -> Any:
        return self._reports.get(timeout=DEADLINE_SECONDS)


@contextmanager
def chromium(url: str, folder: Path) -> Iterator[None]:
    """Keeps `url` open. All that the browser writes goes in `folder`."""
    program = shutil.which("chromium")
    assert program, "Chromium is not installed; ./run test installs it"
    command = [program, *FLAGS, f"--user-data-dir={folder}/profile", url]
    env = {"PATH": os.environ["PATH"], "HOME": str(folder)}
    with subprocess.Popen(command, env=env, start_new_session=True) as browser:
        try:
            yield
        finally:
            os.killpg(browser.pid, signal.SIGKILL)
