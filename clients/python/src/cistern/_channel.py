"""Opens a gRPC channel: its address, its proxy and its credentials."""

import codecs
import ipaddress
import os
from pathlib import Path
from typing import Any

import grpc

from ._options import ConnectOptions, FilePath

DEFAULT_ADDRESS = "127.0.0.1:50051"

Metadata = tuple[tuple[str, str], ...]


def open_channel(address: str, options: ConnectOptions) -> Any:
    if address.startswith(("http://", "https://")) or ":" not in address:
        raise ValueError(f"give the server's gRPC port as HOST:PORT, not {address!r}")
    settings: dict[str, int | str] = {
        "grpc.enable_http_proxy": int(not _is_this_machine(address)),
        "grpc.max_receive_message_length": -1,  # A score can pass the default of 4 MiB.
        "grpc.use_local_subchannel_pool": 1,  # Inherit no other client's back-off.
        "grpc.initial_reconnect_backoff_ms": 100,
        "grpc.max_reconnect_backoff_ms": 1000,
        # Hang up before the server does, after a minute, which gRPC would report on stderr.
        "grpc.client_idle_timeout_ms": 20_000,
        # Pings find a vanished host, which looks just like a long queue.
        "grpc.keepalive_time_ms": 60_000,
        "grpc.http2.max_pings_without_data": 0,
    }
    if server_name := options.get("tls_server_name"):
        settings["grpc.ssl_target_name_override"] = server_name
    credentials = _tls_credentials(options)
    if credentials is None:
        return grpc.aio.insecure_channel(address, list(settings.items()))
    return grpc.aio.secure_channel(address, credentials, list(settings.items()))


def key_metadata(options: ConnectOptions) -> tuple[Metadata, Metadata]:
    """What to send with inference calls, and with admin calls. One key alone is sent with both."""
    api_key, admin_key = options.get("api_key"), options.get("admin_key")
    if api_key is None:
        api_key = os.environ.get("CISTERN_API_KEY", "")
    return _bearer(api_key or admin_key or ""), _bearer(admin_key or api_key)


def _bearer(key: str) -> Metadata:
    key = key.strip()
    if not (key.isascii() and key.isprintable()):
        raise ValueError("a key must be one line of ASCII")
    return (("authorization", f"Bearer {key}"),) if key else ()


def _is_this_machine(address: str) -> bool:
    host = address.rpartition("/")[2].rpartition(":")[0].strip("[]").lower()
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return ip.is_loopback or ip.is_unspecified


def _tls_credentials(options: ConnectOptions) -> Any:
    ca, cert, key = options.get("tls_ca"), options.get("tls_cert"), options.get("tls_key")
    if (cert is None) != (key is None):
        raise ValueError("tls_cert and tls_key go together")
    if not (options.get("tls") or options.get("tls_server_name") or ca or cert):
        return None
    return grpc.ssl_channel_credentials(
        root_certificates=_read_pem(ca),
        private_key=_read_pem(key),
        certificate_chain=_read_pem(cert),
    )


def _read_pem(path: FilePath | None) -> bytes | None:
    if path is None:
        return None
    content = Path(path).expanduser().read_bytes().removeprefix(codecs.BOM_UTF8)
    if b"-----BEGIN " not in content:
        raise ValueError(f"{path} is not a PEM file")
    return content
