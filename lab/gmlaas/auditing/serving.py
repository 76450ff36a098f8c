"""A policy's TOML file behind a real server on loopback, and an attacker's keys to it."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import Any

from gmlaas.auditing.policies import Policy
from gmlaas.keys import Keys
from gmlaas.trials.processes import Say
from gmlaas.trials.throttling import LIFTED, unthrottled
from gmlaas_attacker.attacks.cloning.pieces import NODES
from gmlaas_attacker.oracle import Cost, Transport
from gmlaas_attacker.transports.connection import Connection
from gmlaas_attacker.transports.http import HttpTransport
from gmlaas_attacker.transports.keyring import Keyring
from gmlaas_attacker.transports.splitting import fit, merged
from gmlaas_server.startup.launch import serve
from gmlaas_shared.errors import BudgetSpent, TooLarge
from gmlaas_shared.query import Answer, Query


def serve_policy(say: Say, policy: Policy, model: Path, folder: Path, seed: int) -> None:
    """Serve as `gmlaas serve --config` would, but with no waits, and say the Server."""
    for name in [name for name in os.environ if name.startswith("GMLAAS_")]:
        del os.environ[name]  # they may name the owner's Redis
    flags: dict[str, Any] = {"host": "127.0.0.1", "port": 0, "state_dir": folder, "secret": f"seed {seed}"}
    if policy.limit:  # the burst still caps a request
        flags |= {"rate": f"{LIFTED}/s", "burst": policy.limit.burst}
    flags["defenses"] = unthrottled(policy.defenses)

    class Banner(StringIO):
        def write(self, text: str) -> int:
            if found := re.match(r"Serving .* at (http://\S+)", text):
                say(Server(found[1], folder / "admin.key"))
            return len(text)

    with redirect_stdout(Banner()):
        serve(policy.write(folder, model), **flags)


@dataclass(frozen=True)
class Server:
    url: str
    admin_key_file: Path

    @contextmanager
    def clients(self, count: int) -> Iterator[list[HttpTransport]]:
        """Each with a new key."""
        with ExitStack() as stack:
            operator = stack.enter_context(Keys(self.url, admin_key_file=self.admin_key_file))
            yield [
                HttpTransport(stack.enter_context(closing(Connection(self.url, operator.create()))))
                for _ in range(count)
            ]


class Crowd(Keyring):
    """Keys that give an attack all that the policy allows, so that no accident passes for protection."""

    def __init__(self, transports: Sequence[Transport]) -> None:
        super().__init__(transports)
        limits = transports[0].card.limits
        self._most = min(limits.max_rows, limits.budget or limits.max_rows)
        rows = max(self.card.limits.max_rows, NODES)  # `send` cuts what is too large
        self.card = self.card.model_copy(update={"limits": limits.model_copy(update={"max_rows": rows})})

    def send(self, query: Query, idempotency_key: str) -> tuple[Answer, Cost]:
        if query.rows == 1:
            return super().send(query, idempotency_key)
        if query.rows <= self._most:
            with suppress(BudgetSpent):  # several keys may still have room for a part each
                return super().send(query, idempotency_key)
        try:
            parts = list(fit(query, self.card.limits.model_copy(update={"max_rows": query.rows - 1})))
        except TooLarge:  # connected nodes, whose answers alone are better than none
            return self.send(Query(query.x), idempotency_key)
        answers = [self.send(part, f"{n}.{idempotency_key}")[0] for n, (_, part) in enumerate(parts)]
        return merged([(rows, answer) for (rows, _), answer in zip(parts, answers, strict=True)]), Cost()
