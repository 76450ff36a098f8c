"""The default audit of Cora, from what `experiments.audit` stored."""

from experiments.tables import RESULTS
from gmlaas.auditing.page import read_report
from gmlaas.auditing.phrases import duration, percent, points, traces
from gmlaas.auditing.report import Level
from gmlaas.experiments.tables import Row

STORED = RESULTS / "audit"


def policies() -> list[Row]:
    report = read_report(STORED)
    rows: list[Row] = []
    for policy in report.policies:
        loss = max(customer.loss for customer in policy.customers)
        rows.append(
            {"policy": policy.name + " (recommended)" * (policy is report.chosen)}
            | {name: _figure(level) for name, level in policy.levels.items()}
            | {"worst-served customer loses": points(loss)}
        )
    return rows


def _figure(level: Level) -> str:
    if level.balanced is None:
        return "not attacked"
    runs = level.balanced.runs
    traced = f", {traces(level)}" if level.traced else ""
    return f"{percent(level.score)} ({100 * min(runs):.0f} to {100 * max(runs):.0f}){traced}"


def run() -> list[Row]:
    report = read_report(STORED)
    return [
        {
            "guessing": percent(report.model.guessing),
            "queries": f"{report.options.budget:,}",
            "keys": report.options.keys,
            "jobs": report.jobs,
            "time": duration(report.seconds),
        }
    ]
