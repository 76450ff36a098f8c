"""Reading what is stored."""

import json
import tomllib
from functools import cache
from pathlib import Path
from typing import Any

from experiments.tables import RESULTS
from gmlaas.experiments.cell import read_records
from gmlaas.experiments.summary import Group, groups_of

NOT_RUN = "not run"
TRACING = RESULTS / "watermark/cases.jsonl"


@cache
def study(name: str) -> list[Group]:
    return groups_of(read_records(RESULTS / name))


def select(name: str, **names: str) -> list[Group]:
    return [group for group in study(name) if names.items() <= group.cell.names.model_dump().items()]


def find(name: str, **names: str) -> Group | None:
    return next(iter(select(name, **names)), None)


def get(name: str, **names: str) -> Group:
    if (group := find(name, **names)) is None:
        raise SystemExit(f"{name} has no finished cell for {names}")
    return group


def score(group: Group | None, field: str = "fidelity") -> str:
    """In percent, with the deviation over seeds."""
    return group.percent(lambda result: getattr(result, field)) if group else NOT_RUN


def mean_score(group: Group, field: str) -> str:
    return f"{100 * group.mean(field):.1f}"


@cache
def stored(path: str) -> Any:
    return json.loads((RESULTS / path).read_bytes())


def published(paper: str) -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name(f"published-{paper}.toml").read_text("utf-8"))


def tracing_cases(**wanted: str) -> list[Any]:
    results = map(json.loads, TRACING.read_text().splitlines() if TRACING.exists() else [])
    return [result for result in results if wanted.items() <= result["case"].items()]
