"""Our figures beside those of the TRIDENT paper."""

from experiments.tables.records import NOT_RUN, find, get, mean_score, published, score, study
from gmlaas.experiments.summary import Group, spread
from gmlaas.experiments.tables import Row

PAPER = published("trident")
DATASETS = ["Cora", "CiteSeer", "PubMed", "Computers", "Photo"]  # in the order of the paper's columns
BASELINE_BUDGET = 30_000
LONG_BUDGET = 200_000
# For each victim, the study of all methods, and that of TRIDENT's longer runs.
STUDIES = {"gcn": ("gcn", "computers"), "gat": ("backbones", None), "sage": ("backbones", "sage")}


def _beside(group: Group | None, figures: list[list[float]] | None, column: int) -> str:
    """Our fidelity, then the paper's in parentheses. Each of its figures is an accuracy and a fidelity."""
    return score(group) + (f" ({figures[column][1]:.2f})" if figures else "")


def nodes() -> list[Row]:
    rows: list[Row] = []
    for arch, (results, longer) in STUDIES.items():
        lines: dict[str, list[str]] = {}
        for method in ("Real Data", "Random Graph", "Type III-A", "TRIDENT"):
            groups = [get(results, victim=arch, dataset=name, attack=method) for name in DATASETS]
            lines[method] = [_beside(group, PAPER["node"][arch][method], i) for i, group in enumerate(groups)]
        if arch == "gcn":  # where TRIDENT's runs are longer than the others'
            lines[f"TRIDENT at {BASELINE_BUDGET:,}"] = [group.within(BASELINE_BUDGET) for group in groups]
        if longer:
            lines[f"TRIDENT at {LONG_BUDGET:,}"] = [score(find(longer, dataset=name)) for name in DATASETS]
        lines["(majority class)"] = [mean_score(group, "majority_fidelity") for group in groups]
        for method, figures in lines.items():
            rows.append({"victim": arch, "method": method} | dict(zip(DATASETS, figures, strict=True)))
    return rows


def queries() -> list[Row]:
    rows: list[Row] = []
    for method in ("Random Graph", "Type III-A", "TRIDENT"):
        row = {"method": method}
        for column, dataset in enumerate(DATASETS[:3]):
            paper = f"{PAPER['queries'][method][column]:,}" if method in PAPER["queries"] else "never"
            row[dataset] = f"{get('gcn', dataset=dataset, attack=method).reach(0.9)} ({paper})"
        rows.append(row)
    return rows


def small_budgets() -> list[Row]:
    budgets = {"C.5": [10_000, 100_000, 1_000], "Table 2": PAPER["queries"]["TRIDENT"]}
    return [
        {"budget of": source}
        | {
            dataset: f"{get('gcn', dataset=dataset, attack='TRIDENT').within(budget)} at {budget:,}"
            for dataset, budget in zip(DATASETS, figures, strict=False)
        }
        for source, figures in budgets.items()
    ]


def ablation() -> list[Row]:
    return [
        {"variant": group.cell.names.attack}
        | {f"at {budget:,}": group.within(budget) for budget in (10_000, 30_000)}
        | {"queries to 90%": group.reach(0.9)}
        for group in study("ablation")
    ]


def kl_weight() -> list[Row]:
    rows: list[Row] = []
    for weight in ("0.3", "0.5", "0.7"):
        row = {"weight": weight}
        for column, dataset in enumerate(DATASETS[:4]):
            group = get("kl-weight", dataset=dataset, variant=f"kl_weight={weight}")
            row[dataset] = _beside(group, PAPER["kl_weight"][weight], column)
        rows.append(row)
    return rows


def flipping() -> list[Row]:
    return [
        {
            "labels": group.cell.names.policy,
            "ratio": group.cell.names.attack,
            "at the threshold": group.within(group.cell.policy["flip_after"]),
            "last": score(group),
        }
        for group in study("flipping")
        if group.cell.names.attack in ("alpha 1", "alpha 20")
    ]


def link() -> list[Row]:
    rows: list[Row] = []
    for method in dict.fromkeys(group.cell.names.attack for group in study("link")):
        row = {"method": method}
        for column, dataset in enumerate(DATASETS[:4]):
            group = find("link", dataset=dataset, attack=method)
            row[dataset] = _beside(group, PAPER["link"].get(method), column) if group else NOT_RUN
        rows.append(row)
    majority = {name: mean_score(get("link", dataset=name), "majority_fidelity") for name in DATASETS[:4]}
    return [*rows, {"method": "(majority class)"} | majority]


def seconds() -> list[Row]:
    """Processor time for 30,000 queries. Every query costs the same, so longer runs are scaled down."""
    rows: list[Row] = []
    for method in ("Random Graph", "Type III-F", "TRIDENT"):
        row = {"method": method}
        for column, dataset in enumerate(DATASETS[:4]):
            results = get("gcn", dataset=dataset, attack=method).results
            row[dataset] = spread([run.cpu_seconds * BASELINE_BUDGET / run.queries for run in results], ".0f")
            if method in PAPER["seconds"]:
                row[dataset] += f" ({PAPER['seconds'][method][column]:.0f})"
        rows.append(row)
    return rows
