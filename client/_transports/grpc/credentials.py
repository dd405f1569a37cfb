"""How a client proves who it is, and knows its server."""

import os
from dataclasses import dataclass
from pathlib import Path

import grpc

from lossd.client._environment import File, variable
from lossd.protos.addresses import absolute_path
from lossd.protos.credentials import AUTHORIZATION, BEARER, CertificateFiles, Rotating, checked_token, read_tokens


@dataclass(frozen=True, kw_only=True)
class TLS:
    """Files in PEM, which are read again when they change.

    `ca` holds the authorities that may sign the server's certificate; by default the public ones.
    `cert` and `key` are for a server that asks for client certificates.
    `server_name` is the name that the server's certificate must have; by default the host of the first address.
    """

    ca: File | None = None
    cert: File | None = None
    key: File | None = None
    server_name: str | None = None


def _path(file: File | None) -> Path | None:
    if not isinstance(file, str | os.PathLike | None):
        raise ValueError(f"a file must be given by its path; got {type(file).__name__}.")
    if file and "-----BEGIN" in str(file):  # which the error for a missing file would repeat
        raise ValueError("a certificate or key must be given by its path, not its contents.")
    return absolute_path(file) if file else None


def chosen_tls(tls: TLS | bool | None) -> TLS | None:
    if tls is None:
        found = TLS(
            ca=variable("LOSSD_TLS_CA"),
            cert=variable("LOSSD_TLS_CLIENT_CERT"),
            key=variable("LOSSD_TLS_CLIENT_KEY"),
            server_name=variable("LOSSD_TLS_SERVER_NAME"),
        )
        return None if found == TLS() else found
    if isinstance(tls, bool):
        return TLS() if tls else None
    if not isinstance(tls, TLS):
        raise ValueError(f"tls must be True, False or a TLS, as in TLS(ca='ca.pem'); got {type(tls).__name__}.")
    return tls


class Credentials:
    """Raises ValueError for those that are of no use."""

    def __init__(self, tls: TLS | None = None, token: str | None = "", token_file: File | None = None) -> None:
        if token is None and token_file is None:
            token_file = variable("LOSSD_TOKEN_FILE")
            token = None if token_file else variable("LOSSD_TOKEN")
        if token and token_file:
            raise ValueError("give token or token_file, not both.")
        if tls and bool(tls.cert) != bool(tls.key):
            raise ValueError("a client certificate and its key must be given together.")
        path = _path(token_file)
        self.tls = tls
        self._for_channels: grpc.ChannelCredentials | None = None
        self.token = Rotating(lambda: _first_token(path) if path else token and checked_token(token, "the token given"))
        self.certificates = tls and Rotating(CertificateFiles(_path(tls.ca), _path(tls.key), _path(tls.cert)).read)

    def metadata(self) -> list[tuple[str, str]]:
        self.token.refresh()
        return [(AUTHORIZATION, f"{BEARER} {self.token.value}")] if self.token.value else []

    def for_channels(self) -> grpc.ChannelCredentials | None:
        """The same object until the files change."""
        if self.certificates and (self.certificates.refresh() or self._for_channels is None):
            self._for_channels = grpc.ssl_channel_credentials(*self.certificates.value)
        return self._for_channels


def _first_token(path: Path) -> str:
    if tokens := read_tokens(path):
        return tokens[0]
    raise ValueError(f"{path} holds no token.")
