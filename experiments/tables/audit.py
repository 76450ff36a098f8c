"""The default audit of Cora, from what `experiments.audit` stored."""

from experiments.tables import RESULTS
from gmlaas.auditing.page import read_report
from gmlaas.auditing.phrases import duration, percent
from gmlaas.experiments.tables import Row

STORED = RESULTS / "audit"


def policies() -> list[Row]:
    report = read_report(STORED)
    rows: list[Row] = []
    for policy in report.policies:
        honest = policy.benign["subgraphs"]
        cut_off = f"{honest.served} of {honest.requests} requests answered"
        rows.append(
            {"policy": policy.name + " (recommended)" * (policy is report.chosen)}
            | {name: percent(level.fidelity) for name, level in policy.levels.items()}
            | {"honest accuracy": cut_off if honest.served < honest.requests else percent(honest.accuracy)}
        )
    return rows


def run() -> list[Row]:
    report = read_report(STORED)
    return [
        {
            "majority class": percent(report.model.majority_fidelity),
            "queries": f"{report.options.budget:,}",
            "keys": report.options.keys,
            "jobs": report.jobs,
            "time": duration(report.seconds),
        }
    ]
