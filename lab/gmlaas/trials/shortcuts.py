"""Saving a trial's time: ending an attack that has nothing left to learn, and not running one twice."""

import math
import pickle
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from gmlaas.trials.evaluation import Referee, usable
from gmlaas.trials.hosting import Host
from gmlaas_attacker.oracle import Cost, Transport
from gmlaas_attacker.runs.folder import checkpoints
from gmlaas_attacker.tactics.resplitting import ResplittingKeyring
from gmlaas_shared.errors import BudgetSpent, Refusal
from gmlaas_shared.outputs import output_kind
from gmlaas_shared.query import Answer, Query

LEAST_GAIN = 0.01  # in balanced fidelity
MOST_BYTES = 50 * 2**20  # of a recording. Later requests count as unanswered, so such a run is never reused.


@dataclass(frozen=True)
class Enough:
    """When an attack has nothing left to learn, judging by its balanced fidelity."""

    goal: float  # from here on, it ends if twice the queries gained little
    top: float  # here it ends at once
    patience: float = math.inf  # after so many queries, it ends if four times the queries gained little

    def is_met(self, curve: Sequence[tuple[int, float]]) -> bool:
        queries, last = curve[-1]
        at_half = [score for earlier, score in curve if 2 * earlier <= queries][-1:]
        if last >= self.top or any(self.goal <= half <= last < half + LEAST_GAIN for half in at_half):
            return True
        early = [score for earlier, score in curve if 4 * earlier <= queries]
        best = max(score for _, score in curve)
        return queries >= self.patience and bool(early) and best < max(early) + LEAST_GAIN


class Stopping:
    """Keys that claim to be spent once the run in `folder` has enough. The attack itself sees no score."""

    def __init__(self, keys: Transport, enough: Enough, referee: Referee, folder: Path) -> None:
        self.card, self.usage, self._keys = keys.card, keys.usage, keys
        self._enough, self._referee, self._folder = enough, referee, folder
        self._scores: dict[int, float] = {}

    def send(self, query: Query, idempotency_key: str) -> tuple[Answer, Cost]:
        for queries, path in checkpoints(self._folder).items():
            if queries not in self._scores:
                with torch.random.fork_rng([]):  # opening a network would use up the attack's random numbers
                    score = self._referee.score_saved(queries, path)
                self._scores[queries] = usable(score.balanced_fidelity or 0, self.card)
        if self._scores and self._enough.is_met([*self._scores.items()]):
            raise BudgetSpent("the attack has nothing left to learn")
        return self._keys.send(query, idempotency_key)


class Recording:
    """Keys that write the card, and then each request with its answer or refusal, to `file`."""

    def __init__(self, keys: Transport, file: Path) -> None:
        self.card, self.usage, self._keys, self._file = keys.card, keys.usage, keys, file
        file.write_bytes(pickle.dumps(self.card))

    def send(self, query: Query, idempotency_key: str) -> tuple[Answer, Cost]:
        answer = None
        try:
            answer, cost = self._keys.send(query, idempotency_key)
        finally:
            with self._file.open("ab") as stream:
                entry = query.arrays(), idempotency_key, answer
                pickle.dump(entry if stream.tell() < MOST_BYTES else ({}, "", None), stream)
        return answer, cost


def repeats(host: Host, keys: int, recording: Path) -> bool:
    """Whether this host answers a recorded run exactly as it was answered, so that it would end the same."""
    entries = _entries(recording)
    with host.clients(keys) as clients, suppress(Refusal):
        keyring = ResplittingKeyring(clients)
        kind = output_kind(keyring.card)
        return keyring.card == next(entries) and all(
            answer is not None and not kind.changed(answer, keyring.send(Query(**arrays), name)[0])
            for arrays, name, answer in entries
        )
    return False


def _entries(recording: Path) -> Iterator[Any]:
    with recording.open("rb") as stream:
        while stream.peek(1):
            yield pickle.load(stream)  # written by this audit, in its private folder
