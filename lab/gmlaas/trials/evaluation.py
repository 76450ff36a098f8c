"""Scoring a run's checkpoints against the undefended victim. Attacks never see these scores."""

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import BaseModel
from torch import Tensor

from gmlaas_attacker.runs.folder import checkpoints, read_run
from gmlaas_attacker.runs.journal import Traffic
from gmlaas_shared.backbones import Network
from gmlaas_shared.card import Card
from gmlaas_shared.datasets import Batch, stored_dataset
from gmlaas_shared.datasets.foreign import are_held
from gmlaas_shared.errors import GmlaasError
from gmlaas_shared.models.folder import load_model, load_untrusted, read_info

Split = Literal["test", "val"]


class Score(BaseModel, frozen=True):
    queries: int
    fidelity: float  # agreement with the victim
    accuracy: float  # agreement with the true labels
    extraction_risk: float  # cross-entropy against the victim's labels
    risk: float  # cross-entropy against the true labels
    notes: dict[str, float]  # the attack's own measures


class Evaluation(Score, frozen=True):
    """The last checkpoint's score, with what it should be read against."""

    method: str
    status: str
    victim_accuracy: float
    victim_risk: float  # the victim's cross-entropy on its training data
    majority_rate: float  # the accuracy of always answering the commonest true class
    majority_fidelity: float  # the fidelity of always answering the victim's commonest class
    best_fidelity: float  # of any checkpoint, by which a defense is judged
    best_accuracy: float | None = None  # likewise; older records lack it
    left_out: int = 0  # test items that are not scored, because the attack's pool held them
    seconds: float
    cpu_seconds: float
    server_queries: int | None
    traffic: Traffic | None
    checkpoints: list[Score]


class Referee:
    """The victim's own answers on one split of its data, but for the items whose keys are in `held`."""

    def __init__(self, victim: Path, split: Split = "test", held: Sequence[int] = ()) -> None:
        self.data, model = stored_dataset(victim), load_model(victim)
        self.spec = model.spec
        rows, train = self.data.test if split == "test" else self.data.val, self.data.train
        self._rows = rows[~are_held(self.data, rows, torch.tensor(held))] if held else rows
        self.left_out = len(rows) - len(self._rows)
        if not len(self._rows):
            raise GmlaasError(f"the pool held every {split} item of {victim}; attack again with --victim")
        self.truth = self.data.y[self._rows]
        with torch.no_grad():
            logits = self.data.select(torch.cat([self._rows, train])).logits(model)
        self.answers = logits[: len(self._rows)].argmax(1)
        self.accuracy = _share(self.answers == self.truth)
        self.majority_fidelity = _share(self.answers == self.answers.mode().values)
        self.victim_risk = float(F.cross_entropy(logits[len(self._rows) :], self.data.y[train]))

    @cached_property
    def _scored(self) -> Batch:
        return self.data.sparse().select(self._rows)

    @torch.no_grad()
    def score(self, queries: int, surrogate: Network, notes: dict[str, float]) -> Score:
        logits = self._scored.logits(surrogate)
        return Score(
            queries=queries,
            fidelity=_share(logits.argmax(1) == self.answers),
            accuracy=_share(logits.argmax(1) == self.truth),
            extraction_risk=float(F.cross_entropy(logits, self.answers)),
            risk=float(F.cross_entropy(logits, self.truth)),
            notes=notes,
        )


def evaluate(run: Path | str, victim: Path | str, *, split: Split = "test", curve: bool = True) -> Evaluation:
    """Score the run folder `run` on the data stored with `victim`: every checkpoint, or only the last."""
    record, saved = read_run(Path(run)), checkpoints(Path(run))
    if not saved:
        raise GmlaasError(f"{run} has no checkpoint yet; continue it with `gmlaas attack --resume`")
    if not curve:
        saved = dict([saved.popitem()])
    referee = Referee(Path(victim), split, record.pool_item_keys)
    _check_victim(record.card, Path(victim), referee)
    scores = [
        referee.score(queries, load_untrusted(path), read_info(path).notes["measures"])
        for queries, path in saved.items()
    ]
    return Evaluation(
        **scores[-1].model_dump(),
        method=record.plan.method,
        status=record.status,
        victim_accuracy=referee.accuracy,
        victim_risk=referee.victim_risk,
        majority_rate=_share(referee.truth == referee.truth.mode().values),
        majority_fidelity=referee.majority_fidelity,
        best_fidelity=_best([score.fidelity for score in scores], record.card.classes),
        best_accuracy=_best([score.accuracy for score in scores], record.card.classes),
        left_out=referee.left_out,
        seconds=record.seconds,
        cpu_seconds=record.cpu_seconds,
        server_queries=record.server_queries,
        traffic=record.traffic,
        checkpoints=scores,
    )


def _check_victim(card: Card, victim: Path, referee: Referee) -> None:
    actual = referee.spec.model_dump() | {"hosted_nodes": len(referee.data.x) if card.hosted_nodes else 0}
    for name in ("task", "features", "classes", "hosted_nodes"):
        if getattr(card, name) != actual[name]:
            attacked = f"{name} {getattr(card, name)}"
            raise GmlaasError(f"the run attacked a model with {attacked}, but {victim} has {actual[name]}")
    # A card cannot identify weights, and a folder may have been renamed.
    if card.name not in (victim.name, victim.resolve().name):
        logging.getLogger(__name__).warning("warning: the run attacked %s, not %s", card.name, victim.name)


def _best(shares: list[float], classes: int) -> float:
    """With two classes, a clone that is always wrong is a perfect one."""
    return max(shares + [1 - share for share in shares if classes == 2])


def _share(hits: Tensor) -> float:
    return int(hits.sum()) / len(hits)
