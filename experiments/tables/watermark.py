"""The power and false positives of `gmlaas verify`, from what `experiments.watermark` stored."""

import json
from statistics import mean
from typing import Any

from experiments.tables import RESULTS
from gmlaas.experiments.tables import Row


def _cases() -> list[Any]:
    return [json.loads(line) for line in (RESULTS / "watermark/trials.jsonl").read_text().splitlines()]


def power() -> list[Row]:
    rows: dict[tuple[str, str, str, int], dict[str, str]] = {}
    for case in _cases():
        dataset, task, attack, budget, rate = case["plan"]
        first = {"victim": f"{dataset}, {task}", "attack": attack, "queries": f"{budget:,}"}
        row = rows.setdefault((dataset, task, attack, budget), first)
        row.setdefault("mean fidelity", f"{100 * mean(case['fidelities']):.1f}")
        row[f"traced at {100 * rate:g}%"] = str(sum(verdict["trained_on"] for verdict in case["own"]))
    return list(rows.values())


def false_positives() -> list[Row]:
    rows: list[Row] = []
    cases = _cases()
    for kind, name in {
        "independent": "trained independently",
        "other_keys": "another key's surrogate",
    }.items():
        named = [wrongly for case in cases for wrongly in case["named_wrongly"][kind]]
        tests = [p for case in cases for p in case[kind]]
        row = {"suspect": name, "runs that named an innocent key": f"{sum(named)} of {len(named)}"}
        below = {f"p ≤ {level}": f"{mean(p <= level for p in tests):.1%}" for level in (0.01, 0.05, 0.5)}
        rows.append({**row, "single tests": len(tests), **below})
    return rows
