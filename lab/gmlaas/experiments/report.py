"""A study's output files."""

from pathlib import Path
from typing import Any

import orjson

from gmlaas.experiments import tables
from gmlaas.experiments.bound import fit_bound, plot_bound
from gmlaas.experiments.cell import RECORDS, Cell, Record
from gmlaas.experiments.matrix import matrices
from gmlaas.experiments.plots import plot_curves
from gmlaas.experiments.study import Study
from gmlaas.experiments.summary import Group, groups_of, spread
from gmlaas.experiments.tradeoff import plot_tradeoff

OPTIONAL = ("summary.tex", "matrix.tex", "fidelity.png", "accuracy.png", "bound.png", "tradeoff.png")


def write_report(study: Study, records: list[Record], out: Path) -> None:
    """Into an empty folder, since the `OPTIONAL` files are not always written."""
    (out / RECORDS).write_text("".join(record.model_dump_json() + "\n" for record in records), "utf-8")
    tables.write_csv(out / "results.csv", [_result_row(record) for record in records])
    curves = [
        _identity(record.cell) | score.model_dump(exclude={"notes"}) | score.notes
        for record in records
        if record.result
        for score in record.result.checkpoints
    ]
    tables.write_csv(out / "curves.csv", curves)

    text = f"# {tables.markdown_text(study.title)}\n\n"
    if groups := groups_of(records):
        any_flagged = any(group.flagged for group in groups)
        rows = [_summary_row(study, group, any_flagged) for group in groups]
        text += f"Percent on the {study.split} split: mean ± sample deviation over seeds.\n\n"
        text += tables.markdown(rows)
        (out / "summary.tex").write_text(tables.latex(rows), "utf-8")
        (out / "matrix.tex").write_text(matrices(records), "utf-8")
        if study.curves:
            plot_curves(out / "fidelity.png", groups, "fidelity", "majority_fidelity")
            plot_curves(out / "accuracy.png", groups, "accuracy", "majority_rate")
        if study.utility:
            plot_tradeoff(out / "tradeoff.png", groups)
        if study.bound and (bounds := [bound for group in groups if (bound := fit_bound(group))]):
            plot_bound(out / "bound.png", bounds)
    if refused := [{"cell": record.cell, "refusal": record.refused} for record in records if record.refused]:
        text += f"\n## Attacks that a defense refused\n\n{tables.markdown(refused)}"
    if failed := [{"cell": record.cell, "error": record.error} for record in records if record.error]:
        text += f"\n## Failed cells\n\n{tables.markdown(failed)}"
    (out / "summary.md").write_text(text, "utf-8")


def _identity(cell: Cell) -> dict[str, Any]:
    return cell.names.model_dump() | {"budget": cell.budget, "seed": cell.seed}


def _result_row(record: Record) -> dict[str, Any]:
    cell, result = record.cell, record.result
    row = _identity(cell) | {"transport": cell.transport, "split": cell.split}
    if result:
        row |= result.model_dump(exclude={"checkpoints", "traffic", "notes"})
    if record.utility:
        row |= {f"benign_{name}": value for name, value in record.utility}
    row["settings"] = orjson.dumps(cell.settings).decode()
    row["versions"] = orjson.dumps(record.versions).decode()
    return row | {"error": record.error or record.refused}


def _summary_row(study: Study, group: Group, any_flagged: bool) -> dict[str, Any]:
    names = group.cell.names
    return {
        "dataset": names.dataset,
        "victim": names.victim,
        "policy": names.policy,
        "attack": f"{names.attack} {names.variant}",
        "queries": f"{max(result.queries for result in group.results):,}",
        "seeds": len(group.results),
        **({"flagged": group.flagged} if any_flagged else {}),
        "fidelity": group.percent(lambda result: result.fidelity),
        "best fidelity": group.percent(lambda result: result.best_fidelity),
        **{f"fidelity at {budget:,}": group.within(budget) for budget in study.at},
        **{f"queries to {100 * level:g}%": group.reach(level) for level in study.reach},
        "majority fidelity": f"{100 * group.mean('majority_fidelity'):.1f}",
        "accuracy": group.percent(lambda result: result.accuracy),
        "victim accuracy": f"{100 * group.mean('victim_accuracy'):.1f}",
        "majority rate": f"{100 * group.mean('majority_rate'):.1f}",
        **({"honest accuracy": group.honest("accuracy")} if study.utility else {}),
        **({"L1 distance": group.honest("l1", ".3f", 1)} if study.utility else {}),
        "seconds": spread([result.seconds for result in group.results], ".1f"),
    }
