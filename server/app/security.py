"""Who may call: TLS, client certificates and bearer tokens."""

import asyncio
import contextlib
import hashlib
import hmac
import inspect
import logging
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from grpc.experimental import wrap_server_method_handler
from grpc_health.v1 import health

from lossd.protos.addresses import is_local, unix_path
from lossd.protos.credentials import AUTHORIZATION, BEARER, CertificateFiles, Rotating, checked_token, read_tokens
from lossd.protos.errors import LossdError, Unauthenticated
from lossd.server.rpc.reporting import Context
from lossd.server.telemetry.failures import StartupError

from .listeners import check_address
from .settings import Settings

type Handler = grpc.RpcMethodHandler[Any, Any]
type Refuse = Callable[[LossdError, Context], Awaitable[None]]

_log = logging.getLogger(__name__)

_REFRESH_SECONDS = 1.0
_OPEN_TO_ALL = f"/{health.SERVICE_NAME}/"

_HOW_TO_SECURE = """\
{address} can be reached from other hosts, so the server needs TLS and a way to know its callers.
  TLS:                  --tls-cert FILE --tls-key FILE
  and either a token:   --token-file FILE, or the variable LOSSD_TOKEN
  or certificates:      --tls-client-ca FILE
On a network where everyone may read and make calls, pass --insecure instead."""


class Security:
    """Raises StartupError for settings that are unsafe or of no use."""

    def __init__(self, settings: Settings, refuse: Refuse) -> None:
        _check(settings)
        try:
            self._tls = _Tls(settings) if settings.tls_cert else None
            self._tokens = _TokenCheck(settings, refuse) if settings.token_file or settings.token else None
        except ValueError as error:
            raise StartupError(str(error)) from None
        self.credentials = self._tls.credentials if self._tls else None
        self.interceptors = [self._tokens] if self._tokens else []

    async def follow_files(self) -> None:
        """Runs until it is cancelled."""
        while parts := [part for part in (self._tls, self._tokens) if part]:
            await asyncio.sleep(_REFRESH_SECONDS)
            for part in parts:
                await part.refresh()


def _check(settings: Settings) -> None:
    check_address(settings.listen)
    if bool(settings.tls_cert) != bool(settings.tls_key) or (settings.tls_client_ca and not settings.tls_cert):
        raise StartupError("TLS needs both --tls-cert and --tls-key.")
    if settings.tls_cert and unix_path(settings.listen):
        raise StartupError("a Unix socket is private to its user and has no TLS. Leave out the --tls options.")
    knows_callers = settings.token_file or settings.token or settings.tls_client_ca
    if not is_local(settings.listen) and not (settings.tls_cert and knows_callers):
        if not settings.insecure:
            raise StartupError(_HOW_TO_SECURE.format(address=settings.listen))
        _log.warning("listening on %s with --insecure", settings.listen)


class _Tls:
    def __init__(self, settings: Settings) -> None:
        self._files = Rotating(CertificateFiles(settings.tls_client_ca, settings.tls_key, settings.tls_cert).read)
        self._configured = self._files.value
        self.credentials = grpc.dynamic_ssl_server_credentials(
            self._configuration(), self._before_handshake, require_client_authentication=bool(settings.tls_client_ca)
        )

    async def refresh(self) -> None:
        if await asyncio.to_thread(self._files.refresh):
            _log.info("new connections use the changed TLS files")

    def _before_handshake(self) -> Any:
        """None tells gRPC that nothing has changed."""
        return None if self._configured == self._files.value else self._configuration()

    def _configuration(self) -> grpc.ServerCertificateConfiguration:
        authorities, key, chain = self._configured = self._files.value
        assert key
        assert chain
        return grpc.ssl_server_certificate_configuration([(key, chain)], authorities)


def _digest(token: str) -> bytes:
    """Tokens are compared by digest, so that the time does not tell even their length."""
    return hashlib.sha256(token.encode(errors="replace")).digest()


class _TokenCheck(grpc.aio.ServerInterceptor):
    """Guards every RPC but health. It checks one when it opens, and ends it if its token is revoked."""

    def __init__(self, settings: Settings, refuse: Refuse) -> None:
        def read() -> list[bytes]:
            file, token = settings.token_file, settings.token or ""
            return list(map(_digest, read_tokens(file) if file else [checked_token(token, "LOSSD_TOKEN")]))

        self._digests, self._refuse = Rotating(read), refuse
        if not self._digests.value:
            raise ValueError(f"{settings.token_file} holds no token.")
        self._running: dict[asyncio.Timeout, bytes] = {}

    async def refresh(self) -> None:
        if await asyncio.to_thread(self._digests.refresh):
            _log.info("the token file has changed, and holds %d", len(self._digests.value))
            for rpc, digest in self._running.items():
                if not self._accepts(digest) and not rpc.expired():
                    rpc.reschedule(0)

    def _accepts(self, digest: bytes) -> bool:
        return sum(hmac.compare_digest(digest, known) for known in self._digests.value) > 0

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable["Handler | None"]],
        details: grpc.HandlerCallDetails,
    ) -> "Handler | None":
        if details.method.startswith(_OPEN_TO_ALL):
            return await continuation(details)
        scheme, _, token = str(dict(details.invocation_metadata).get(AUTHORIZATION, "")).partition(" ")
        if scheme.lower() != BEARER.lower():
            return self._refusal(
                "the server needs a token. Set LOSSD_TOKEN or LOSSD_TOKEN_FILE, or send 'authorization: Bearer TOKEN'."
            )
        digest = _digest(token.strip())
        if not self._accepts(digest):
            return self._refusal("the server does not know this token.")
        handler: Handler | None = wrap_server_method_handler(
            lambda serve: self._until_revoked(serve, digest), await continuation(details)
        )
        return handler

    def _refusal(self, reason: str) -> Handler:
        async def refuse(requests: object, context: Context) -> None:
            await self._refuse(Unauthenticated(reason), context)

        # This kind of handler fits every RPC, and answers without reading a stranger's message.
        return grpc.stream_stream_rpc_method_handler(refuse)

    def _until_revoked(self, serve: Callable[[Any, Context], Any], digest: bytes) -> Callable[[Any, Context], Any]:
        async def guarded(request: Any, context: Context) -> Any:
            try:
                async with asyncio.timeout(None) as rpc:
                    self._running[rpc] = digest
                    if self._accepts(digest):  # again, since a unary request may have taken any time to arrive
                        return await _run(serve(request, context), context)
            except TimeoutError:
                if not rpc.expired():
                    raise
            finally:
                del self._running[rpc]
            return await self._refuse(Unauthenticated("the call's token was revoked."), context)

        return guarded


async def _run(serving: Any, context: Context) -> Any:
    """A handler is a coroutine, or an asynchronous generator of replies."""
    if not inspect.isasyncgen(serving):
        return await serving
    async with contextlib.aclosing(serving):
        async for reply in serving:
            await context.write(reply)
    return None
