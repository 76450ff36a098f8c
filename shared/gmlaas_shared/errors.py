"""Every error that gmlaas raises on purpose. Each message is one line that names the cause."""

import re
from http import HTTPStatus
from typing import ClassVar

from pydantic import ValidationError


class GmlaasError(Exception):
    """Catch this to catch them all."""


class BadSetting(GmlaasError):
    """An option, a setting or a name that cannot be used."""


class BadData(GmlaasError):
    """A dataset or a user's file that cannot be read, or is ambiguous."""


class BadModel(GmlaasError):
    """An owner's code or weights that cannot be imported or opened."""


class BadFolder(GmlaasError):
    """A stored folder that is missing, corrupt or from a later release."""


class OutputTaken(GmlaasError):
    """An output folder that holds something, or that another process is writing."""


class Unsupported(GmlaasError):
    """A method that does not apply to this model or this data."""


class ServerError(GmlaasError):
    """The client could not reach a server, or make sense of it."""


class Refusal(GmlaasError):
    """A request that was refused and cost nothing."""

    status: ClassVar[int]
    type: ClassVar[str]

    def __init__(self, detail: str, *, retry_after: float | None = None) -> None:
        super().__init__(detail)
        self.retry_after = retry_after
        self.headers: dict[str, str] = {}


class Unauthorized(Refusal):
    status, type = 401, "urn:gmlaas:unauthorized"


class Flagged(Refusal):
    status, type = 403, "urn:gmlaas:flagged"


class NotFound(Refusal):
    status, type = 404, "urn:gmlaas:not-found"


class TooLarge(Refusal):
    status, type = 413, "urn:gmlaas:too-large"


class Invalid(Refusal):
    status, type = 422, "urn:gmlaas:invalid"


class Throttled(Refusal):
    status, type = 429, "urn:gmlaas:throttled"  # with Retry-After


class BudgetSpent(Refusal):
    status, type = 429, "urn:gmlaas:budget-spent"  # without Retry-After


class Unavailable(Refusal):
    status, type = 503, "urn:gmlaas:unavailable"  # with Retry-After


class BadGateway(Refusal):
    status, type = 502, "urn:gmlaas:bad-gateway"  # the upstream failed


class GatewayTimeout(Refusal):
    status, type = 504, "urn:gmlaas:gateway-timeout"


def problem(status: int, detail: str, kind: str = "about:blank") -> dict[str, str | int]:
    """An RFC 9457 problem document, plus the `error` member that inference-protocol clients read."""
    title = HTTPStatus(status).phrase
    return {"type": kind, "title": title, "status": status, "detail": detail, "error": detail}


def one_line(error: ValidationError) -> str:
    """Pydantic's report as `field: cause; ...`, without the input, which may be a secret."""
    causes = []
    for item in error.errors():
        cause = "unknown name" if item["type"] == "extra_forbidden" else item["msg"]
        # Pydantic also lists which branch of a union failed, in names that are no identifiers.
        field = ".".join(str(part) for part in item["loc"] if not re.search(r"\[|constrained-", str(part)))
        causes.append(f"{field}: " * bool(field) + cause.removeprefix("Value error, "))
    return "; ".join(causes)
