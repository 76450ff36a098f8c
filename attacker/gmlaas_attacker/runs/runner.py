"""Running an attack: the plan, the journal, checkpoints and the final record."""

import math
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from gmlaas_attacker.attacks import Attack, Pool, build_attack
from gmlaas_attacker.oracle import Transport
from gmlaas_attacker.runs.checkpointing import Checkpoints
from gmlaas_attacker.runs.folder import Plan, Run, Status, create_run, read_run, versions, writing
from gmlaas_attacker.runs.journalled import JournalledOracle
from gmlaas_attacker.transports.keyring import Keyring
from gmlaas_shared.errors import BadSetting, BudgetSpent, Flagged
from gmlaas_shared.storage.folders import require_free

# Called after each step with the queries spent, the queries allowed and the attack's notes.
Progress = Callable[[int, int, Mapping[str, float]], None]


def run_attack(
    transport: Transport,
    *,
    method: str,
    budget: int,
    out: Path,
    seed: int = 0,
    settings: Mapping[str, Any] | None = None,
    pool: Pool | None = None,
    resume: bool = False,
    progress: Progress = lambda spent, allowed, notes: None,
) -> Run:
    attack = build_attack(method, settings or {})
    attack.check(method, transport.card, pool)
    pool = pool and pool.for_model(transport.card)
    if budget < 1:
        raise BadSetting("the budget must be at least 1")
    plan = Plan(
        method=method,
        settings=attack.model_dump(mode="json"),
        budget=budget,
        seed=seed,
        pool=pool and pool.name,
    )
    run = _reopen(out, plan, transport) if resume else _start(out, plan, transport, pool)
    all_answered = run.traffic and run.traffic.queries == run.allowed
    if run.status == "finished" or (run.status != "unfinished" and all_answered):
        return run

    try:
        with (
            writing(out, run) as journal,
            transport.noting(journal.last_sender()) if isinstance(transport, Keyring) else nullcontext(),
            _reproducible(seed, run.threads),
            _timed(run),
        ):
            oracle = JournalledOracle(transport, journal, run.card, run.allowed, run.id, pool)
            _follow(attack, oracle, Checkpoints(out, run, journal), run, progress)
    finally:
        # Nothing was asked, so `out` is free for another try.
        if not resume and run.status == "unfinished" and run.traffic and journal.is_empty():
            shutil.rmtree(out)
    if (usage := transport.usage()) and usage.id == run.key_id and run.server_start is not None:
        run.server_queries = usage.queries - run.server_start
        run.save(out)
    return run


def _start(out: Path, plan: Plan, transport: Transport, pool: Pool | None) -> Run:
    require_free(out, "choose another --out, or continue a run with --resume")
    usage = transport.usage()
    # Planning for what the key has left lets the attack end properly instead of being cut off.
    allowed = min(plan.budget, usage.remaining) if usage and usage.remaining is not None else plan.budget
    if not allowed:
        raise BudgetSpent("the key's budget on the server is already spent")
    run = Run(
        id=uuid.uuid4().hex,
        plan=plan,
        card=transport.card,
        allowed=allowed,
        # Idle threads spin, which slows a server on the same machine unless it has a core left.
        threads=max(1, min(torch.get_num_threads(), (os.cpu_count() or 1) - 1)),
        versions=versions(),
        key_id=usage.id if usage else None,
        server_start=usage.queries if usage else None,
        pool_item_keys=pool.item_keys if pool else (),
    )
    create_run(out, run)
    return run


def _reopen(out: Path, plan: Plan, transport: Transport) -> Run:
    run = read_run(out)
    before, now = ({**vars(p), **p.settings, "settings": None} for p in (run.plan, plan))
    for name, value in before.items():
        if value != now.get(name):
            raise BadSetting(f"cannot resume {out}: it was started with {name} {value}, not {now.get(name)}")
    if transport.card.model_dump(exclude={"limits"}) != run.card.model_dump(exclude={"limits"}):
        raise BadSetting(f"cannot resume {out}: the model's card is not the one that the run started with")
    return run


def _follow(
    attack: Attack, oracle: JournalledOracle, checkpoints: Checkpoints, run: Run, progress: Progress
) -> None:
    last = None
    status: Status = "finished" if run.allowed == run.plan.budget else "out of server budget"
    try:
        for last in oracle.steps(attack):
            # JSON has no NaN.
            run.notes = {name: float(value) for name, value in last.notes.items() if math.isfinite(value)}
            progress(oracle.spent, run.allowed, run.notes)
            checkpoints.follow(oracle.spent, last.model, run.notes)
    except BudgetSpent:
        if last is None:
            raise
        status = "out of server budget"
    if last is None:
        raise BadSetting(f"{run.plan.method} made no surrogate from a budget of {run.allowed} queries")
    if oracle.refusal is None:
        checkpoints.save(oracle.spent, last.model, run.notes)
        run.status = status
        return
    checkpoints.replace(oracle.spent, last.model, run.notes)
    run.status = "flagged" if isinstance(oracle.refusal, Flagged) else "throttled"
    if run.status == "throttled":
        raise oracle.refusal


@contextmanager
def _timed(run: Run) -> Iterator[None]:
    began, cpu_began = time.monotonic(), time.process_time()
    try:
        yield
    finally:
        run.seconds += time.monotonic() - began
        run.cpu_seconds += time.process_time() - cpu_began


@contextmanager
def _reproducible(seed: int, threads: int) -> Iterator[None]:
    threads_before, strict_before = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        torch.set_num_threads(threads)
        torch.use_deterministic_algorithms(threads > 1)
        try:
            yield
        finally:
            torch.set_num_threads(threads_before)
            torch.use_deterministic_algorithms(strict_before)
