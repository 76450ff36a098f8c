"""Running one cell."""

import platform
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from gmlaas.experiments.cell import Cell, Record
from gmlaas.experiments.stock import defended_victim, utility_of
from gmlaas.keys import Keys
from gmlaas.trials.evaluation import evaluate
from gmlaas.trials.hosting import local_transport, server_process
from gmlaas.trials.pools import pool_for
from gmlaas_attacker.attacks import build_attack
from gmlaas_attacker.oracle import Transport
from gmlaas_attacker.runs.folder import checkpoints, versions
from gmlaas_attacker.runs.runner import run_attack
from gmlaas_attacker.transports.connection import Connection
from gmlaas_attacker.transports.http import HttpTransport
from gmlaas_attacker.transports.keyring import spread
from gmlaas_shared.errors import Invalid


@dataclass(frozen=True)
class Site:
    """Where cells run. None of it affects their results."""

    cache: Path
    redis: str | None


def run_cell(cell: Cell, site: Site) -> Record:
    torch.set_num_threads(1)  # the thread count changes how sums round
    attack = build_attack(cell.method, cell.settings)
    # A rate limit changes no answer, only the time taken. The secret is fixed so that flips repeat.
    policy = {"rate": "off", "secret": f"seed {cell.seed}", **cell.policy}
    if site.redis:
        policy["redis"] = site.redis
    with tempfile.TemporaryDirectory(prefix="gmlaas-") as folder:
        victim, out = defended_victim(cell, site.cache, Path(folder)), Path(folder, "run")
        refused = None
        with _connected(cell, victim, policy) as transport:
            try:
                run_attack(
                    transport,
                    method=cell.method,
                    budget=cell.budget,
                    out=out,
                    seed=cell.seed,
                    settings=cell.settings,
                    pool=pool_for(victim, attack, cell.pool, spare_val=cell.split == "val"),
                )
            except Invalid as refusal:
                if not cell.policy.get("defense"):
                    raise
                refused = str(refusal)
        return Record(
            cell=cell,
            versions=versions() | {"python": platform.python_version()},
            result=evaluate(out, victim, split=cell.split, curve=cell.curves) if checkpoints(out) else None,
            refused=refused,
            utility=utility_of(cell, victim, policy, site.cache) if cell.utility else None,
        )


@contextmanager
def _connected(cell: Cell, victim: Path, policy: dict[str, Any]) -> Iterator[Transport]:
    others = range((cell.keys or 1) - 1)
    if cell.transport == "local":
        with local_transport(victim, **policy) as transport:
            yield spread([transport, *(transport.another() for _ in others)])
    else:
        with server_process([victim], policy) as server, ExitStack() as stack:
            with Keys(server.url, admin_key_file=server.admin_key_file) as operator:
                keys = [server.key, *(operator.create() for _ in others)]
            connections = [stack.enter_context(closing(Connection(server.url, key))) for key in keys]
            yield spread([HttpTransport(connection) for connection in connections])
