"""Figures and settings as text."""

from collections.abc import Iterable
from typing import Any

from gmlaas.auditing.report import Clients, PolicyResult, Price
from gmlaas_server.settings import exact_settings


def percent(share: float | None) -> str:
    return "none" if share is None else f"{share:.1%}"


def target(share: float) -> str:
    return f"{100 * share:.4g}%"


def dollars(amount: float) -> str:
    return "under $0.01" if 0 < amount < 0.01 else f"${amount:,.2f}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def duration(seconds: float) -> str:
    for unit, size in (("years", 365 * 86400), ("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.{int(seconds < 10 * size)}f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 1 else "under 1 s"


def waits(price: Price, keys: int) -> str:
    def one(seconds: float) -> str:
        return f"waits {duration(seconds)}" if seconds else "no wait"

    if price.wait_seconds is None:
        return f"needs {price.keys:,} keys"
    if price.one_key_wait_seconds == price.wait_seconds:
        return one(price.wait_seconds)
    many = f"{one(price.wait_seconds)} with {keys:,} keys"
    if price.one_key_wait_seconds is None:
        return f"{many}; needs {price.keys:,}"
    return f"{many}; {duration(price.one_key_wait_seconds)} with one"


def pace(policy: PolicyResult, clients: Clients) -> str | None:
    """The honest requests a minute that a key's rate limit allows, if there is one."""
    if (limit := exact_settings(**policy.settings).limit) is None:
        return None
    honest = policy.benign[clients]
    requests = 60 * limit.per_second * honest.requests / honest.queries
    return f"{requests:,.0f}" if requests >= 10 else f"{requests:.2g}"


def points(loss: float | None) -> str:
    if loss is None or not round(100 * loss, 1):
        return "no loss"
    return f"{abs(100 * loss):.1f} points {'lower' if loss > 0 else 'higher'}"


def listed(words: Iterable[str], joint: str = "and") -> str:
    *others, last = words
    return f"{', '.join(others)} {joint} {last}" if others else last


def traits(settings: dict[str, Any], hosted: bool) -> list[str]:
    """A policy in a few words each."""
    policy = exact_settings(**settings)
    return [
        {"labels": "labels only", "probs": "probabilities"}[policy.output],
        *[f"node ids {'on' if policy.node_ids else 'off'}"] * hosted,
        f"{policy.rate} a key, burst {policy.limit.burst:,}" if policy.limit else "no rate limit",
        "no budget" if policy.budget is None else f"budget {policy.budget:,} a key",
        ", ".join(policy.active_defenses()) or "no defenses",
    ]
