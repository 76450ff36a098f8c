"""The cost, power and false accusations of tracing, from what `experiments.watermark` stored."""

from collections import defaultdict
from statistics import mean, median
from typing import Any

from experiments.tables.records import tracing_cases
from gmlaas.experiments.tables import Row

# Every other thief evades.
PLAIN = ("`active`", "own GCN", "own GAT", "own GraphSAGE", "own GIN", "`boundary`", "`trident`")


def cost() -> list[Row]:
    return [
        {
            "victim": _victim(each),
            "test items": f"{each['items']:,}",
            "accuracy": f"{100 * each['accuracy']:.1f}",
            "points lost": f"{100 * (each['accuracy'] - mean(each['served_accuracy'])):.2f}",
            "by the worst of 20 keys": f"{100 * (each['accuracy'] - min(each['served_accuracy'])):.2f}",
            "answers changed": f"{mean(each['changed']):.1%}",
        }
        for each in tracing_cases(study="cost")
    ]


def power() -> list[Row]:
    cases = [each for each in tracing_cases(study="power") if each["case"]["thief"] in PLAIN]
    cases.sort(key=lambda each: (PLAIN.index(each["case"]["thief"]), each["case"]["victim"]))
    return [
        {"thief": each["case"]["thief"].strip("`"), "victim": _victim(each), **_copies(each)}
        for each in cases
    ]


def evasions() -> list[Row]:
    cases = [each for each in tracing_cases(study="power") if each["case"]["thief"] not in PLAIN]
    return [{"the thief": each["case"]["thief"], **_copies(each)} for each in cases]


def false_accusations() -> list[Row]:
    groups: defaultdict[tuple[str, str], list[Any]] = defaultdict(list)
    for each in tracing_cases(study="innocent"):
        groups["trained independently", each["case"]["client"]] += each["runs"]
    for each in tracing_cases(study="power"):
        groups["another key's copy", "asks real items, or makes a copy"] += [
            copy["innocent"] for copy in each["copies"]
        ]
    rows: list[Row] = []
    for (suspect, client), runs in groups.items():
        keys, pooled = sum(run["keys"] for run in runs), [run["copied"] for run in runs if "copied" in run]
        rows.append(
            {
                "suspect": suspect,
                "each innocent key": client,
                "runs that named one": f"{sum(run['named'] > 0 for run in runs)} of {len(runs)}",
                'runs that said "copied"': f"{sum(pooled)} of {len(pooled)}" if pooled else "",
                "single tests with p ≤ 0.01": f"{sum(run['below_level'] for run in runs)} of {keys:,}",
            }
        )
    return rows


def _victim(result: Any) -> str:
    return str(
        result["case"]["victim"].removesuffix(" node").removesuffix(" graph").replace(" link", ", links")
    )


def _copies(result: Any) -> Row:
    copies = result["copies"]
    return {
        "queries": f"{round(mean(copy['queries'] for copy in copies)):,}",
        "fidelity": f"{100 * mean(copy['fidelity'] for copy in copies):.1f}",
        "items probed": round(median(copy["probed"] for copy in copies)),
        "key named": sum(copy["named"] for copy in copies),
        "copied, pooled": sum(copy["copied"] for copy in copies),
    }
