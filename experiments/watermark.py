"""The power and false positives of `gmlaas verify`, for docs/watermark.md.

`python experiments/watermark.py --redis URL` runs the trials that have no stored result, then fills the page.
Keys are drawn afresh, so a second run marks other items.
"""

import secrets
import tempfile
from itertools import groupby, product
from pathlib import Path
from statistics import mean, median
from typing import Annotated, NamedTuple

import torch
import typer
from pages import DOCS, RESULTS, Tables, fill
from pydantic import BaseModel

import gmlaas
from gmlaas.experiments.tables import Row
from gmlaas.trials.hosting import local_transport
from gmlaas.trials.pools import pool_for
from gmlaas.verification import Verdict
from gmlaas_attacker.attacks import build_attack
from gmlaas_attacker.runs.runner import run_attack
from gmlaas_shared.card import Task

PAGE = DOCS / "watermark.md"
STORED = RESULTS / "watermark/trials.jsonl"
KEYS = 5
RATES = (0.005, 0.02)


class Plan(NamedTuple):
    dataset: str
    task: Task
    attack: str
    budget: int
    rate: float


GRID: dict[tuple[str, Task, str], tuple[int, ...]] = {
    ("Cora", "node", "boundary"): (1000, 3000),
    ("Cora", "node", "trident"): (1000, 3000, 10_000),
    ("digits", "node", "boundary"): (1000, 3000, 10_000),
    ("digits", "node", "trident"): (3000, 10_000),
    ("Cora", "node", "active"): (300,),
    ("Cora", "link", "trident"): (3000,),
    ("PROTEINS", "graph", "trident"): (3000,),
    ("PROTEINS", "graph", "boundary"): (3000,),
}
PLANS = [Plan(*row, *rest) for row, budgets in GRID.items() for rest in product(budgets, RATES)]


class Trial(BaseModel):
    """One server, whose keys each make a clone. Every model is then tested against every key."""

    plan: Plan
    fidelities: list[float]
    own: list[Verdict]  # of each clone on its key, if that key has stored items
    other_keys: list[float]  # uncorrected p-values of clones on the other keys
    independent: list[float]  # the same of models that never saw the API
    named_wrongly: dict[str, list[bool]]  # for each suspect, whether `verify` named an innocent key


def trained(plan: Plan, arch: str | None, seed: int, cache: Path) -> Path:
    if not (folder := cache / f"{plan.dataset}-{plan.task}-{arch or 'default'}-{seed}").exists():
        gmlaas.train(plan.dataset, task=plan.task, arch=arch, seed=seed, out=folder, device="cpu")
    return folder


def run(plan: Plan, redis: str, cache: Path, scratch: Path) -> Trial:
    # Marks are stored by model name, so a new name keeps other trials' keys out.
    (victim := scratch / f"victim-{secrets.token_hex(4)}").symlink_to(trained(plan, None, 0, cache))
    pool = pool_for(victim, build_attack(plan.attack, {}), None, spare_val=False)
    policy = {"defense": ["dawn"], "defenses": {"dawn": {"rate": plan.rate}}, "rate": "off", "redis": redis}
    clones = {}
    with local_transport(victim, **policy) as first:
        for seed in range(KEYS):
            key, out = first.another(), scratch / str(seed)
            run_attack(key, method=plan.attack, budget=plan.budget, out=out, seed=seed, pool=pool)
            clones[key.usage().id] = out

    own, others = [], []
    for key_id, clone in clones.items():
        verdicts = gmlaas.verify(clone, victim, redis=redis)
        own += [verdict for verdict in verdicts if verdict.id == key_id]
        others.append([verdict for verdict in verdicts if verdict.id != key_id])
    independent = [
        gmlaas.verify(trained(plan, arch, 1, cache), victim, redis=redis) for arch in (None, "sage")
    ]
    return Trial(
        plan=plan,
        fidelities=[gmlaas.evaluate(clone, victim, curve=False).fidelity for clone in clones.values()],
        own=own,
        other_keys=[verdict.uncorrected_p for verdicts in others for verdict in verdicts],
        independent=[verdict.uncorrected_p for verdicts in independent for verdict in verdicts],
        named_wrongly={
            kind: [any(verdict.trained_on for verdict in verdicts) for verdicts in suspects]
            for kind, suspects in {"other_keys": others, "independent": independent}.items()
        },
    )


def stored() -> dict[Plan, Trial]:
    lines = STORED.read_text().splitlines() if STORED.exists() else []
    return {trial.plan: trial for trial in map(Trial.model_validate_json, lines)}


def power() -> list[Row]:
    rows: list[Row] = []
    trials = stored()
    for (dataset, task, attack, budget), plans in groupby(PLANS, lambda plan: plan[:4]):
        row = {"victim": f"{dataset}, {task}", "attack": attack, "queries": f"{budget:,}"}
        for trial in (trials[plan] for plan in plans):
            at, marks = f"{100 * trial.plan.rate:g}%", sum(verdict.marks for verdict in trial.own)
            row |= {
                f"named at {at}": f"{sum(verdict.trained_on for verdict in trial.own)} of {KEYS}",
                f"median p at {at}": f"{median(verdict.p_value for verdict in trial.own):.1g}",
                f"repeated at {at}": f"{sum(verdict.marks_repeated for verdict in trial.own)} of {marks:,}",
                f"fidelity at {at}": f"{100 * mean(trial.fidelities):.1f}",
            }
        rows.append(row)
    return rows


def false_positives() -> list[Row]:
    rows: list[Row] = []
    trials = stored().values()
    for kind, name in {"independent": "trained independently", "other_keys": "another key's clone"}.items():
        named = [wrongly for trial in trials for wrongly in trial.named_wrongly[kind]]
        tests = [p for trial in trials for p in getattr(trial, kind)]
        row = {"suspect": name, "runs that named an innocent key": f"{sum(named)} of {len(named)}"}
        below = {
            f"p ≤ {level}": f"{100 * mean(p <= level for p in tests):.1f}%" for level in (0.01, 0.05, 0.5)
        }
        rows.append({**row, "single tests": len(tests), **below})
    return rows


TABLES: Tables = {"power": power, "false positives": false_positives}


def main(
    redis: Annotated[str | None, typer.Option(help="A throwaway one. Without it, nothing is run.")] = None,
    cache: Path = Path("out/cache/watermark"),
) -> None:
    torch.set_num_threads(1)
    STORED.parent.mkdir(exist_ok=True)
    for plan in PLANS:
        if redis and plan not in stored():
            with tempfile.TemporaryDirectory() as scratch, STORED.open("a") as file:
                print(run(plan, redis, cache.resolve(), Path(scratch)).model_dump_json(), file=file)
    fill(PAGE, TABLES)


if __name__ == "__main__":
    typer.run(main)
