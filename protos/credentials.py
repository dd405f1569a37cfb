"""Tokens and certificates in files that may be replaced at any time, as server and SDK both read them."""

import logging
import re
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

AUTHORIZATION, BEARER = "authorization", "Bearer"

_log = logging.getLogger("lossd.credentials")


class Rotating[Value]:
    """What `read` last made of some files. Its ValueError is passed on the first time, and later only logged."""

    def __init__(self, read: Callable[[], Value]) -> None:
        self._read, self._complaint = read, ""
        self.value = read()

    def refresh(self) -> bool:
        """Read the files again, and tell whether the value has changed."""
        try:
            value = self._read()
        except ValueError as error:
            if str(error) != self._complaint:
                _log.warning("keeping the earlier credentials: %s", error)
            self._complaint = str(error)
            return False
        changed, self.value, self._complaint = value != self.value, value, ""
        return changed


def _contents(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}.") from None


def checked_token(text: str, source: str) -> str:
    if not isinstance(text, str) or not re.fullmatch("[!-~]+", text.strip()):
        raise ValueError(f"{source} is not a token, which is printable ASCII without spaces.")
    return text.strip()


def read_tokens(path: Path) -> list[str]:
    """One a line. Blank lines and those that start with # do not count."""
    lines = [line.strip() for line in _contents(path).decode("utf-8-sig", "replace").splitlines()]
    return [
        checked_token(line, f"line {number} of {path}")
        for number, line in enumerate(lines, 1)
        if line and not line.startswith("#")
    ]


class Certificates(NamedTuple):
    """One side's part in TLS, as PEM."""

    authorities: bytes | None
    key: bytes | None
    chain: bytes | None


class CertificateFiles:
    def __init__(self, authorities: Path | None, key: Path | None, chain: Path | None) -> None:
        self._paths = authorities, key, chain
        self._checked: Certificates | None = None

    def read(self) -> Certificates:
        certificates = Certificates(*[_contents(path) if path else None for path in self._paths])
        if certificates != self._checked:
            self._check(*self._paths)
            self._checked = certificates
        return certificates

    @staticmethod
    def _check(authorities: Path | None, key: Path | None, chain: Path | None) -> None:
        """gRPC would take anything, such as half of a rotation, and then fail each handshake without a reason."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            if authorities:
                context.load_verify_locations(authorities)
        except OSError:
            raise ValueError(f"{authorities} holds no certificate in PEM.") from None
        try:
            if chain:
                context.load_cert_chain(chain, key, password="")
        except OSError:
            raise ValueError(f"{chain} and {key} are not a certificate and its unencrypted key in PEM.") from None
