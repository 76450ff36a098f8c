"""Figures and settings as text."""

from collections.abc import Iterable

from gmlaas.auditing.report import Level, Price
from gmlaas_shared.card import Knowledge

HOLDING: dict[Knowledge, str] = {
    "data-free": "only an API key",
    "statistics": "averages of your data",
    "foreign data": "another dataset",
    "real data": "some of your data",
}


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


def wait(price: Price, keys: int) -> str:
    """What the rate limit adds for an attacker with up to so many keys."""
    if price.wait_seconds is None:
        return f"needs {price.keys:,} keys"
    if price.one_key_wait_seconds == 0:
        return "no wait, even with one key"
    many = f"{duration(price.wait_seconds) if price.wait_seconds else 'no wait'} with {counted(keys, 'key')}"
    if price.one_key_wait_seconds is None or keys == 1:
        return many
    return f"{duration(price.one_key_wait_seconds)} with one key, {many}"


def points(loss: float | None) -> str:
    return "nothing" if loss is None or round(100 * loss, 1) <= 0 else f"{100 * loss:.1f} points"


def fidelity(level: Level) -> str:
    """Where an attack failed, a better copy may well exist."""
    if level.score is None:
        return "unknown"
    return "≥ " * (not (level.complete and level.proves)) + percent(level.score)


def traces(level: Level) -> str:
    return f"{sum(level.traced)} of {len(level.traced)} traced" if level.traced else ""


def listed(words: Iterable[str], joint: str = "and") -> str:
    *others, last = words
    return f"{', '.join(others)} {joint} {last}" if others else last
