"""Keys and certificates, made afresh for each test run, and what a client shows of them."""

import ssl
import subprocess
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

KEY_A, KEY_B, ADMIN_KEY = "test-key-a-5d1c0e", "test-key-b-97f2aa", "test-admin-key-30be41"


@dataclass(frozen=True)
class Identity:
    certificate: Path
    key: Path


def certify(
    folder: Path, name: str, signer: Identity | None = None, host: str = "IP:127.0.0.1"
) -> Identity:
    """A certificate for `host`, which can sign others. With no signer it signs itself."""
    made = Identity(folder / f"{name}.pem", folder / f"{name}.key")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
    words: list[str | Path] = ["-subj", f"/CN={name}", "-addext", f"subjectAltName={host}"]
    words += ["-out", made.certificate, "-keyout", made.key]
    if signer:
        words += ["-CA", signer.certificate, "-CAkey", signer.key]
    subprocess.run([*command.split(), *words], check=True, capture_output=True)
    return made


@dataclass(frozen=True)
class Credentials:
    """With an `authority`, the client uses TLS and trusts that certificate."""

    key: str | None = None
    authority: Path | None = None
    identity: Identity | None = None

    @property
    def headers(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self.key}"} if self.key else {}

    @cached_property
    def tls(self) -> ssl.SSLContext | None:
        if not self.authority:
            return None
        context = ssl.create_default_context(cafile=self.authority)
        if self.identity:
            context.load_cert_chain(self.identity.certificate, self.identity.key)
        return context


ANONYMOUS = Credentials()


class Secrets:
    """Files in `folder` for a secured server, and the flags that name them."""

    def __init__(self, folder: Path) -> None:
        self.authority = certify(folder, "authority")
        self.server = certify(folder, "server", self.authority)
        self.client = certify(folder, "client", self.authority)
        self.stranger = certify(folder, "stranger")
        self.api_keys, self.admin_keys = folder / "api-keys", folder / "admin-keys"
        self.api_keys.write_text(f"{KEY_A}\n{KEY_B}\n")
        self.admin_keys.write_text(f"{ADMIN_KEY}\n")

        self.key_flags = ("--api-key-file", self.api_keys, "--admin-key-file", self.admin_keys)
        self.tls_flags = ("--tls-cert", self.server.certificate, "--tls-key", self.server.key)
        self.mutual_flags = (*self.tls_flags, "--tls-client-ca", self.authority.certificate)
        self.over_tls = Credentials(authority=self.authority.certificate)
        self.certified = Credentials(authority=self.authority.certificate, identity=self.client)
