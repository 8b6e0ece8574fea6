"""An HTTP client that sends exactly what it is told to, and reads only when it is told to."""

import http.client
import json
import socket
import struct
from collections.abc import Iterator, Mapping
from typing import Any, Self

from tests.e2e.choices import DEADLINE_SECONDS
from tests.e2e.credentials import Credentials
from tests.e2e.server import HttpReply, Server

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"

# To a client with a small buffer, a stream with these fields cannot finish unread.
BULKY_STREAM: Mapping[str, Any] = {
    "prompt": "bulky",
    "stream": True,
    "temperature": 0,
    "ignore_eos": True,
    "logprobs": 20,
    "max_tokens": 900,
}


def head(method: str, path: str, *headers: str, version: str = "1.1") -> bytes:
    return "\r\n".join([f"{method} {path} HTTP/{version}", "Host: test", *headers, "", ""]).encode()


def post(path: str, body: object, *headers: str, version: str = "1.1") -> bytes:
    """Bytes are the body as they are, and anything else becomes JSON."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return head("POST", path, f"Content-Length: {len(data)}", *headers, version=version) + data


def chunked(data: bytes, size: int) -> bytes:
    parts = [data[start : start + size] for start in range(0, len(data), size)]
    return b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in [*parts, b""])


class RawConnection:
    def __init__(
        self,
        server: Server,
        data: bytes = b"",
        small_buffer: bool = False,
        credentials: Credentials | None = None,
    ) -> None:
        """Of the credentials, by default the server's own, it uses only the certificates."""
        self.socket = socket.socket()
        self.socket.settimeout(DEADLINE_SECONDS)
        if small_buffer:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        self.socket.connect(server.http_address)
        if tls := (credentials or server.credentials).tls:
            self.socket = tls.wrap_socket(self.socket, server_hostname=server.http_address[0])
        self._file = self.socket.makefile("rb")
        self.send(data)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def send(self, data: bytes) -> None:
        self.socket.sendall(data)

    def close(self) -> None:
        self._file.close()
        self.socket.close()

    def reset(self) -> None:
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close()

    def read_head(self) -> HttpReply:
        status = int(self._file.readline().split()[1])
        return HttpReply(status, http.client.parse_headers(self._file), b"")

    def chunks(self) -> Iterator[bytes]:
        while size := int(self._file.readline(), 16):
            yield self._file.read(size)
            assert self._file.read(2) == b"\r\n"
        assert self._file.read(2) == b"\r\n"

    def read_body(self, reply: HttpReply) -> HttpReply:
        if reply.headers["Transfer-Encoding"] == "chunked":
            body = b"".join(self.chunks())
        else:
            body = self._file.read(int(reply.headers.get("Content-Length", -1)))
        return HttpReply(reply.status, reply.headers, body)

    def read(self) -> HttpReply:
        return self.read_body(self.read_head())

    def is_closed(self) -> bool:
        """Waits for the server to send more, or to close."""
        return self._file.read(1) == b""
