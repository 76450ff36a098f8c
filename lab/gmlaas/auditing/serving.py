"""A policy's TOML file behind a real server on loopback, and an attacker's keys to it."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np

from gmlaas.auditing.policies import Policy
from gmlaas.auditing.processes import Say
from gmlaas.keys import Keys
from gmlaas_attacker.attacks.cloning.pieces import NODES
from gmlaas_attacker.connection import Connection
from gmlaas_attacker.fitting import fit, merged
from gmlaas_attacker.http import HttpTransport
from gmlaas_attacker.keyring import Keyring
from gmlaas_attacker.oracle import Cost, Transport
from gmlaas_server.launch import serve
from gmlaas_shared.card import Usage
from gmlaas_shared.errors import BudgetSpent, TooLarge, Unauthorized
from gmlaas_shared.query import Answer, Query

LIFTED = 10**11  # queries per second


def serve_policy(say: Say, policy: Policy, model: Path, folder: Path, seed: int) -> None:
    """Serve as `gmlaas serve --config` would, but with no waits, and say the Server."""
    for name in [name for name in os.environ if name.startswith("GMLAAS_")]:
        del os.environ[name]  # they may name the owner's Redis
    flags: dict[str, Any] = {"host": "127.0.0.1", "port": 0, "state_dir": folder, "secret": f"seed {seed}"}
    if policy.limit:  # the burst still caps a request
        flags |= {"rate": f"{LIFTED}/s", "burst": policy.limit.burst}
    if "decoy" in (defenses := policy.defenses):
        flags["defenses"] = defenses | {"decoy": defenses["decoy"] | {"throttle_rate": LIFTED}}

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
        super().__init__([_Undeterred(transport) for transport in transports])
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


class _Undeterred:
    """Once its key is blocked it makes up blank answers, so the attack still learns from the true ones."""

    def __init__(self, transport: Transport) -> None:
        self._transport, self.card, self._random = transport, transport.card, np.random.default_rng(0)

    def usage(self) -> Usage | None:
        return self._transport.usage()

    def send(self, query: Query, idempotency_key: str) -> tuple[Answer, Cost]:
        with suppress(Unauthorized):
            return self._transport.send(query, idempotency_key)
        even = np.full((query.rows, self.card.classes), 1 / self.card.classes, np.float32)
        labels = self._random.integers(self.card.classes, size=query.rows)
        return Answer(labels, even if self.card.output == "probs" else None), Cost()
