"""A Hugging Face hub on loopback that serves one model and misbehaves on request."""

import hashlib
import json
import math
import re
import threading
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

MODEL = "acme/tiny"


def is_in_lfs(name):
    return name.endswith((".safetensors", ".gguf"))


def hash_of(name, data):
    if is_in_lfs(name):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


@dataclass
class Request:
    at_store: bool
    method: str
    name: str
    range: str | None
    authorization: str | None


@dataclass
class Fault:
    """What goes wrong with one GET of a file's bytes."""

    status: int | None = None
    cut_after: int | None = None
    hold: threading.Event | None = None  # Wait for this before cutting.
    goes_on: bool = False  # After the hold, send the rest and do not cut.
    headers: dict | None = None  # To go with `status`.
    ignore_range: bool = False
    body: bytes | None = None


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub = self.server.hub
        if hub.lists_files and self.path == f"/api/models/{MODEL}/revision/main":
            if hub.list_faults:
                return self.reply(*hub.list_faults.pop(0))
            siblings = [{"rfilename": name} for name in hub.commits[hub.refs["main"]]]
            return self.reply(200, {}, json.dumps({"siblings": siblings}).encode())
        route = re.fullmatch(r"/(.+)/(resolve|bytes)/([^/]+)/(.+)", self.path)
        if route is None:
            return self.reply(404, {})
        model, action, revision, name = map(unquote, route.groups())
        at_store = self.server is hub.store
        asked = self.headers
        hub.requests.append(
            Request(at_store, self.command, name, asked["Range"], asked["Authorization"])
        )
        if hub.forced_reply and time.time() < hub.forced_until:
            return self.reply(*hub.forced_reply)
        if model != MODEL:
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        commit = hub.refs.get(revision, revision)
        if commit not in hub.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        hub.after_lookup()
        data = hub.commits[commit].get(name)
        if data is None:
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if action == "bytes":
            return self.send_bytes(commit, name, data)

        # As on the real hub, a file in LFS is on another host and any other is at another path.
        headers = {"X-Repo-Commit": commit, "X-Linked-Etag": f'"{hash_of(name, data)}"'}
        location = f"/{MODEL}/bytes/{commit}/{quote(name)}"
        if is_in_lfs(name):
            headers |= {"X-Linked-Size": len(data), "Location": hub.store_url + location}
        else:
            headers |= {"Location": location}
        return self.reply(302, headers | hub.header_overrides.get(name, {}), b"Found.")

    do_HEAD = do_GET

    def send_bytes(self, commit, name, data):
        hub = self.server.hub
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hash_of(name, data)}"'}
        if self.server is hub.store:
            headers = {"ETag": '"the-stores-own"'}
        if self.command == "HEAD" and hub.hides_sizes:
            return self.reply(200, headers | {"Content-Length": None})
        faults = hub.faults[name]
        fault = faults.pop(0) if faults and self.command == "GET" else Fault()
        if fault.status:
            return self.reply(fault.status, fault.headers or {}, b"An error page.")

        status, body = 200, data if fault.body is None else fault.body
        if self.headers["Range"] and not fault.ignore_range:
            first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"]).groups()
            start, end = int(first), min(int(last or len(body)) + 1, len(body))
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(body)}"
            status, body = 206, body[start:end]
        if self.command == "GET":
            hub.bytes_sent[name] += len(body)
        self.reply(status, headers | {"Content-Length": len(body)}, body[: fault.cut_after])
        if fault.hold:
            fault.hold.wait(60)
        if fault.goes_on:
            return self.wfile.write(body[fault.cut_after :])
        self.close_connection = fault.cut_after is not None
        return None


class MockHub:
    def __init__(self, tls=None):
        self.commits = {}
        self.refs = {}
        self.requests = []
        self.bytes_sent = Counter()  # By file name.
        self.faults = defaultdict(list)  # By file name; each is used once.
        self.header_overrides = {}  # By file name.
        self.forced_reply = None  # A status and headers for every request.
        self.forced_until = math.inf  # The time.time() at which that ends.
        self.lists_files = False
        self.list_faults = []  # A status and headers for each of the next requests for the list.
        self.hides_sizes = False  # Of the files that are not in LFS.
        self.after_lookup = lambda: None
        self.front, self.url = self.listen(tls)
        self.store, self.store_url = self.listen(None)

    def listen(self, tls):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.hub = self
        server.handle_error = lambda *arguments: None  # Clients hang up in many of the tests.
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server, f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"

    def publish(self, files, revision="main"):
        commit = hashlib.sha1(b"%d" % len(self.commits)).hexdigest()
        self.commits[commit] = files
        self.refs[revision] = commit
        return commit

    def ranges_sent(self):
        """The Range header of each request for a file in LFS."""
        return [r.range for r in self.requests if r.at_store and r.method == "GET"]

    def close(self):
        for server in (self.front, self.store):
            server.shutdown()
            server.server_close()
