"""A gRPC client made of bare HTTP/2 frames, for stalling where a real one never would."""

import ctypes
import itertools
import socket
import ssl
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Self

from tests.e2e.choices import DEADLINE_SECONDS

DATA, HEADERS, RST_STREAM, SETTINGS, PING, WINDOW_UPDATE = 0, 1, 3, 4, 6, 8
PRIORITY, CONTINUATION = 2, 9
END_STREAM = ACK = 1
END_HEADERS, PADDED = 4, 8
INITIAL_WINDOW_SIZE = 4
MAX_FRAME_BYTES = 16384
SO_ATTACH_FILTER, BPF_RETURN = 26, 6


def framed(message: bytes) -> bytes:
    """A message with gRPC's prefix, which gives its size."""
    return struct.pack(">BI", 0, len(message)) + message


def frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return len(payload).to_bytes(3, "big") + struct.pack(">BBI", kind, flags, stream) + payload


def _literal(text: str) -> bytes:
    """An HPACK string, with no Huffman coding."""
    size = len(text)
    length = [min(size, 127)]
    if size >= 127:
        size -= 127
        while size >= 128:
            length.append(size % 128 + 128)
            size //= 128
        length.append(size)
    return bytes(length) + text.encode()


class RawConnection:
    """Reads its socket only inside its own methods, and widens a call's `window` only if told."""

    def __init__(
        self,
        address: str,
        window: int = 1 << 30,
        acknowledge: bool = True,
        tls: ssl.SSLContext | None = None,
        small_buffer: bool = False,
    ) -> None:
        self._acknowledge = acknowledge
        host, port = address.rsplit(":", 1)
        self._socket = socket.socket()
        self._socket.settimeout(DEADLINE_SECONDS)
        if small_buffer:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        self._socket.connect((host, int(port)))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if tls:
            tls.set_alpn_protocols(["h2"])
            self._socket = tls.wrap_socket(self._socket, server_hostname=host)
        self._input = self._socket.makefile("rb")
        self._streams = itertools.count(1, 2)
        self._credit: defaultdict[int, int] = defaultdict(int, {0: 65535})
        self._endings: dict[int, bytes] = {}
        self._received: defaultdict[int, bytes] = defaultdict(bytes)
        self._ping_answered = False
        self.server_window = 0
        self._socket.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        self._send_frame(SETTINGS, 0, 0, struct.pack(">HI", INITIAL_WINDOW_SIZE, window))
        self._send_frame(WINDOW_UPDATE, 0, 0, struct.pack(">I", 1 << 30))
        self._read_until(lambda: self.server_window > 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._input.close()
        self._socket.close()

    def open(self, path: str, split: bool = False, **metadata: str) -> int:
        """Starts a call, and returns its stream. `split` sends its headers in two frames."""
        headers = {
            ":method": "POST",
            ":scheme": "http",
            ":path": path,
            ":authority": "localhost",
            "content-type": "application/grpc",
            "te": "trailers",
            **metadata,
        }
        stream = next(self._streams)
        self._credit[stream] = self.server_window
        block = b"".join(b"\0" + _literal(name) + _literal(text) for name, text in headers.items())
        if split:
            self._send_frame(HEADERS, PADDED, stream, b"\3" + block[:20] + bytes(3))
            self._send_frame(CONTINUATION, END_HEADERS, stream, block[20:])
        else:
            self._send_frame(HEADERS, END_HEADERS, stream, block)
        return stream

    def send(self, stream: int, data: bytes, end: bool = False, early: bool = False) -> int:
        """Sends as flow control allows, until the server ends the call. Returns how much went.

        With `early`, it sends as if it had not yet read the server's window.
        """

        def room() -> int:
            if early:
                return MAX_FRAME_BYTES
            return min(self._credit[0], self._credit[stream], MAX_FRAME_BYTES)

        sent = 0
        while sent < len(data):
            self._read_until(lambda: room() > 0 or stream in self._endings)
            if stream in self._endings:
                break
            piece = data[sent : sent + room()]
            sent += len(piece)
            self._credit[0] -= len(piece)
            self._credit[stream] -= len(piece)
            self._send_frame(DATA, END_STREAM if end and sent == len(data) else 0, stream, piece)
        return sent

    def is_closed_by(self, pieces: Iterable[bytes]) -> bool:
        """Sends the bytes as they are, and says whether the server hung up before the next ping."""
        try:
            for piece in pieces:
                self._socket.sendall(piece)
            self.num_ended()
        except (ConnectionError, ssl.SSLError):
            return True
        return False

    def window(self, stream: int) -> int:
        """How much more it may send, by what it has read so far."""
        return self._credit[stream]

    def widen(self, stream: int, size: int) -> None:
        self._send_frame(WINDOW_UPDATE, 0, stream, struct.pack(">I", size))

    def receive(self, stream: int, size: int) -> None:
        """Reads until the call's reply has this many bytes in all, or has ended."""
        self._read_until(lambda: len(self._received[stream]) >= size or stream in self._endings)

    def messages(self, stream: int) -> Iterator[bytes]:
        """Those that have been read from the socket so far."""
        data = self._received[stream]
        while data:
            end = 5 + int.from_bytes(data[1:5], "big")
            yield data[5:end]
            data = data[end:]

    def cancel(self, stream: int) -> None:
        self._send_frame(RST_STREAM, 0, stream, struct.pack(">I", 8))

    def ending(self, stream: int) -> bytes:
        """Waits for the call's trailers, in which the server's message can be read as it is."""
        self._read_until(lambda: stream in self._endings)
        return self._endings[stream]

    @property
    def endings(self) -> list[bytes]:
        """The trailers that have been read so far."""
        return list(self._endings.values())

    def has_ended(self, stream: int) -> bool:
        self.num_ended()
        return stream in self._endings

    def settle(self) -> None:
        """Waits for the server's answers so far, and has TCP acknowledge them without its delay."""
        self.num_ended()
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)

    def drop_all_packets(self) -> None:
        """From now on its system acknowledges nothing, as if its network had gone."""
        accept_nothing = ctypes.create_string_buffer(struct.pack("HBBI", BPF_RETURN, 0, 0, 0))
        program = struct.pack("HP", 1, ctypes.addressof(accept_nothing))
        self._socket.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, program)

    def num_ended(self) -> int:
        """How many calls the server had ended by the time that it got to this one's ping."""
        self._ping_answered = False
        self._send_frame(PING, 0, 0, bytes(8))
        self._read_until(lambda: self._ping_answered)
        return len(self._endings)

    def _send_frame(self, kind: int, flags: int, stream: int, payload: bytes = b"") -> None:
        self._socket.sendall(frame(kind, flags, stream, payload))

    def _read_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            header = self._input.read(9)
            if len(header) < 9:
                raise ConnectionResetError("the server closed the connection")
            payload = self._input.read(int.from_bytes(header[:3], "big"))
            kind, flags, stream = struct.unpack(">BBI", header[3:])
            if kind == SETTINGS and not flags & ACK:
                settings = dict(struct.iter_unpack(">HI", payload))
                self.server_window = settings.get(INITIAL_WINDOW_SIZE, self.server_window)
                if self._acknowledge:
                    self._send_frame(SETTINGS, ACK, 0)
            elif kind == DATA:
                self._received[stream] += payload
            elif kind == WINDOW_UPDATE:
                self._credit[stream] += int.from_bytes(payload, "big")
            elif kind == PING and flags & ACK:
                self._ping_answered = True
            elif kind == RST_STREAM or (kind == HEADERS and flags & END_STREAM):
                self._endings.setdefault(stream, payload)
