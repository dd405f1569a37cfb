"""The server's log: a line for each event, as text or as JSON, with the id of the request that it is about."""

import datetime
import json
import logging
import secrets
import time
from typing import Any

from lossd.protos.errors import LossdError, Overloaded

_log = logging.getLogger("lossd.requests")

_MOST_FAILURES_A_SECOND = 100


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        fields = "".join(f" {name}={json.dumps(value)}" for name, value in getattr(record, "fields", {}).items())
        return f"{self.formatTime(record)} {record.levelname} {record.message}{fields}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        when = datetime.datetime.fromtimestamp(record.created, datetime.UTC).isoformat(timespec="milliseconds")
        line = {"time": when, "level": record.levelname.lower(), "message": record.getMessage()}
        line |= getattr(record, "fields", {})
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


def _is_news(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback if a caller leaves while its reply is on the way, unless it has heard of that first."""
    return not str(record.msg).startswith("ExecuteBatchError raised in core")


def start_logging(level: str, *, as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if as_json else _Text())
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_news)
    logging.getLogger("lossd").setLevel(level.upper())


class _Ration(logging.Filter):
    """Keeps a flood of bad calls from filling the disk or hiding the rest. The next line counts those left out."""

    _second = _lines = _left_out = 0

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno != logging.INFO:
            return True
        if (second := int(time.monotonic())) != self._second:
            self._second, self._lines = second, 0
        self._lines += 1
        if self._lines > _MOST_FAILURES_A_SECOND:
            self._left_out += 1
            return False
        if self._left_out:
            vars(record)["fields"]["lines_left_out"], self._left_out = self._left_out, 0
        return True


_log.addFilter(_Ration())


def new_id() -> str:
    return secrets.token_hex(6)


def logs_every_request() -> bool:
    return _log.isEnabledFor(logging.DEBUG)


def log_request(request_id: str, error: LossdError | None, **fields: Any) -> None:
    """Record how a request ended, and give its error the id."""
    if error is None:
        _log.debug("request done", extra={"fields": {"request_id": request_id, **fields, "code": "OK"}})
        return
    error.request_id = request_id
    level = {LossdError: logging.ERROR, Overloaded: logging.DEBUG}.get(type(error), logging.INFO)
    fields = {"request_id": request_id, **fields, "code": error.reason, "error": str(error)}
    _log.log(level, "request failed", extra={"fields": fields})
