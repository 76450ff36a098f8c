"""Run the default audit of a GCN on Cora, store it, and fill docs/audit.md. With --render, only render it."""

import argparse
import shutil
import tempfile
from pathlib import Path

from pages import DOCS, RESULTS, Tables, fill

import gmlaas
from gmlaas.auditing.page import REPORT, read_report, render
from gmlaas.auditing.phrases import duration, percent
from gmlaas.auditing.report import Benign
from gmlaas.experiments.tables import Row

PAGE = DOCS / "audit.md"
STORED = RESULTS / "audit"


def accuracy(benign: Benign) -> str:
    if benign.served < benign.requests:
        return f"{benign.served} of {benign.requests} requests answered"
    return percent(benign.accuracy)


def policies() -> list[Row]:
    report = read_report(STORED)
    return [
        {"policy": policy.name + " (recommended)" * (policy is report.chosen)}
        | {name: percent(level.fidelity) for name, level in policy.levels.items()}
        | {"benign accuracy": accuracy(policy.benign["subgraphs"])}
        for policy in report.policies
    ]


def run() -> list[Row]:
    report = read_report(STORED)
    return [
        {
            "majority class": percent(report.model.majority_fidelity),
            "queries": f"{report.options.budget:,}",
            "keys": str(report.options.keys),
            "jobs": str(report.jobs),
            "time": duration(report.seconds),
        }
    ]


TABLES: Tables = {"policies": policies, "run": run}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--render", action="store_true", help="use the stored report")
    parser.add_argument("--jobs", type=int, help="attacks to run at once")
    arguments = parser.parse_args()
    if not arguments.render:
        with tempfile.TemporaryDirectory() as folder:
            gmlaas.train("Cora", out=(model := Path(folder, "cora")))
            gmlaas.audit(model, out=Path(folder, "audit"), jobs=arguments.jobs)
            STORED.mkdir(exist_ok=True)
            shutil.copy(Path(folder, "audit", REPORT), STORED)
    render(STORED)
    fill(PAGE, TABLES)
