"""The power and false positives of `gmlaas verify`, for docs/results/defenses.md.

`python -m experiments.watermark --run` runs the cases that have no stored result, then fills the page.
Keys are drawn afresh, so a second run marks other items.
"""

import tempfile
from itertools import product
from pathlib import Path
from typing import Annotated, NamedTuple

import typer
from pydantic import BaseModel

import gmlaas
from experiments.tables import RESULTS, fill_pages
from gmlaas.trials.hosting import Deployment, server_process
from gmlaas.trials.processes import ProcessPool
from gmlaas.trials.runner import PRELOAD, Trial, attack_host
from gmlaas.verification import Verdict
from gmlaas_attacker.runs.folder import read_run
from gmlaas_shared.card import Task

STORED = RESULTS / "watermark/trials.jsonl"
KEYS = 5
RATES = (0.005, 0.02)


class Case(NamedTuple):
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
CASES = [Case(*row, *rest) for row, budgets in GRID.items() for rest in product(budgets, RATES)]


class CaseResult(BaseModel):
    """One server, whose keys each make a surrogate. Every model is then tested against every key."""

    plan: Case
    fidelities: list[float]
    own: list[Verdict]  # of each surrogate on its key, if that key has stored items
    other_keys: list[float]  # uncorrected p-values of surrogates on the other keys
    independent: list[float]  # the same of models that never saw the API
    named_wrongly: dict[str, list[bool]]  # for each suspect, whether `verify` named an innocent key


def trained(plan: Case, arch: str | None, seed: int, cache: Path) -> Path:
    if not (folder := cache / f"{plan.dataset}-{plan.task}-{arch or 'default'}-{seed}").exists():
        gmlaas.train(plan.dataset, task=plan.task, arch=arch, seed=seed, out=folder, device="cpu")
    return folder


def measure(processes: ProcessPool, plan: Case, cache: Path, scratch: Path) -> CaseResult:
    victim = trained(plan, None, 0, cache)
    policy = {"defense": ["dawn"], "defenses": {"dawn": {"rate": plan.rate}}, "rate": "off"}
    deployment = Deployment(victim, policy)
    fidelities, own, others = [], [], []
    runs = [scratch / str(seed) for seed in range(KEYS)]
    # A server of its own has a store of its own, which keeps the keys of other cases out.
    with server_process(processes, [victim], deployment.settings()) as server:
        for seed, run in enumerate(runs):
            attack = Trial(deployment, plan.attack, plan.budget, seed=seed, curve=False)
            scores = processes.call(attack_host, server, attack, run).evaluation
            assert scores is not None
            fidelities.append(scores.fidelity)
        for run in runs:
            verdicts, key_id = gmlaas.verify(run, victim, state_dir=server.state_dir), read_run(run).key_id
            own += [verdict for verdict in verdicts if verdict.id == key_id]
            others.append([verdict for verdict in verdicts if verdict.id != key_id])
        independent = [
            gmlaas.verify(trained(plan, arch, 1, cache), victim, state_dir=server.state_dir)
            for arch in (None, "sage")
        ]
    return CaseResult(
        plan=plan,
        fidelities=fidelities,
        own=own,
        other_keys=[verdict.uncorrected_p for verdicts in others for verdict in verdicts],
        independent=[verdict.uncorrected_p for verdicts in independent for verdict in verdicts],
        named_wrongly={
            kind: [any(verdict.trained_on for verdict in verdicts) for verdicts in suspects]
            for kind, suspects in {"other_keys": others, "independent": independent}.items()
        },
    )


def stored() -> dict[Case, CaseResult]:
    lines = STORED.read_text().splitlines() if STORED.exists() else []
    return {result.plan: result for result in map(CaseResult.model_validate_json, lines)}


def main(
    run: Annotated[bool, typer.Option("--run", help="Without it, only the page is filled.")] = False,
    cache: Path = Path("out/cache/watermark"),
) -> None:
    STORED.parent.mkdir(exist_ok=True)
    with ProcessPool(preload=PRELOAD) as processes:
        for plan in CASES:
            if run and plan not in stored():
                with tempfile.TemporaryDirectory() as scratch, STORED.open("a") as file:
                    print(
                        measure(processes, plan, cache.resolve(), Path(scratch)).model_dump_json(), file=file
                    )
    fill_pages()


if __name__ == "__main__":
    typer.run(main)
