"""Scoring a run's checkpoints against the undefended victim. Attacks never see these scores."""

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from statistics import stdev
from typing import Literal

import torch
from pydantic import BaseModel

from gmlaas_attacker.runs.folder import checkpoints, read_run
from gmlaas_attacker.runs.journal import Traffic
from gmlaas_shared.backbones import Network, Spec
from gmlaas_shared.card import Card
from gmlaas_shared.datasets import Batch, stored_dataset
from gmlaas_shared.datasets.foreign import are_held
from gmlaas_shared.errors import BadFolder, BadSetting
from gmlaas_shared.models.folder import load_model, load_remote, load_untrusted, read_info
from gmlaas_shared.outputs import output_kind

Split = Literal["test", "val"]
RESAMPLES = 100


class Score(BaseModel, frozen=True):
    queries: int
    fidelity: float  # agreement with the victim
    balanced_fidelity: float | None = None  # rare answers count as much as common ones; older records lack it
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
    balanced_baseline: float | None = None  # the balanced fidelity of the best constant answer
    margin: float | None = None  # half the 95% interval of the best balanced fidelity, over the test items
    left_out: int = 0  # test items that are not scored, because the attack's pool held them
    seconds: float
    cpu_seconds: float
    server_queries: int | None
    traffic: Traffic | None
    checkpoints: list[Score]


class Referee:
    """The victim's own answers on one split of its data, but for the items whose keys are in `held`."""

    def __init__(self, victim: Path, split: Split = "test", held: Sequence[int] = ()) -> None:
        self.data, model = stored_dataset(victim), load_offline(victim)
        self.victim, self.spec, self.kind = victim, model.spec, output_kind(model.spec)
        rows, train = self.data.test if split == "test" else self.data.val, self.data.train
        self._rows = rows[~are_held(self.data, rows, torch.tensor(held))] if held else rows
        self.left_out = len(rows) - len(self._rows)
        if not len(self._rows):
            raise BadSetting(f"the pool held every {split} item of {victim}; attack again with --victim")
        self.truth = self.data.y[self._rows]
        with torch.no_grad():
            logits = self.data.select(torch.cat([self._rows, train])).logits(model)
        self.answers = self.kind.predict(logits[: len(self._rows)])
        self.accuracy = self.kind.agreement(self.answers, self.truth)
        self.majority_fidelity = self.kind.baseline(self.answers)
        self.balanced_baseline = self.kind.balanced_baseline(self.answers)
        self.victim_risk = float(self.kind.loss(logits[len(self._rows) :], self.data.y[train]))

    @cached_property
    def _scored(self) -> Batch:
        return self.data.sparse().select(self._rows)

    @torch.no_grad()
    def score(self, queries: int, surrogate: Network, notes: dict[str, float]) -> Score:
        logits = self._scored.logits(surrogate)
        predicted = self.kind.predict(logits)
        return Score(
            queries=queries,
            fidelity=self.kind.agreement(predicted, self.answers),
            balanced_fidelity=self.kind.balanced_agreement(predicted, self.answers),
            accuracy=self.kind.agreement(predicted, self.truth),
            extraction_risk=float(self.kind.loss(logits, self.answers)),
            risk=float(self.kind.loss(logits, self.truth)),
            notes=notes,
        )

    def score_saved(self, queries: int, checkpoint: Path) -> Score:
        return self.score(queries, load_untrusted(checkpoint), read_info(checkpoint).notes["measures"])

    @torch.no_grad()
    def margin(self, surrogate: Network) -> float:
        """Half the width of a 95% interval of its balanced fidelity, from resampling the items."""
        predicted, items = self.kind.predict(self._scored.logits(surrogate)), len(self.answers)
        draws = torch.randint(items, (RESAMPLES, items), generator=torch.Generator().manual_seed(0))
        return 1.96 * stdev(
            self.kind.balanced_agreement(predicted[rows], self.answers[rows]) for rows in draws
        )


def evaluate(run: Path | str, victim: Path | str, *, split: Split = "test", curve: bool = True) -> Evaluation:
    """Score the run folder `run` on the data stored with `victim`: every checkpoint, or only the last."""
    held = read_run(Path(run)).pool_item_keys
    return evaluate_with(Referee(Path(victim), split, held), Path(run), curve=curve)


def evaluate_with(referee: Referee, run: Path, *, curve: bool = True) -> Evaluation:
    record, saved = read_run(run), checkpoints(run)
    if not saved:
        raise BadFolder(f"{run} has no checkpoint yet; continue it with `gmlaas attack --resume`")
    if not curve:
        saved = dict([saved.popitem()])
    _check_victim(record.card, referee)
    scores = [referee.score_saved(queries, path) for queries, path in saved.items()]
    best = max(scores, key=lambda score: usable(score.balanced_fidelity or 0, record.card))
    return Evaluation(
        **scores[-1].model_dump(),
        method=record.plan.method,
        status=record.status,
        victim_accuracy=referee.accuracy,
        victim_risk=referee.victim_risk,
        majority_rate=referee.kind.baseline(referee.truth),
        majority_fidelity=referee.majority_fidelity,
        best_fidelity=max(usable(score.fidelity, record.card) for score in scores),
        best_accuracy=max(usable(score.accuracy, record.card) for score in scores),
        balanced_baseline=referee.balanced_baseline,
        margin=referee.margin(load_untrusted(saved[best.queries])),
        left_out=referee.left_out,
        seconds=record.seconds,
        cpu_seconds=record.cpu_seconds,
        server_queries=record.server_queries,
        traffic=record.traffic,
        checkpoints=scores,
    )


def load_offline(victim: Path) -> Network:
    """A folder that names another server has its answers on its own data, so scoring sends nothing there."""
    return load_remote(victim) if read_info(victim).upstream else load_model(victim)


def _check_victim(card: Card, referee: Referee) -> None:
    victim = referee.victim
    actual = dict(referee.spec) | {"hosted_nodes": len(referee.data.x) if card.hosted_nodes else 0}
    for name in ("task", "kind", "features", "classes", "hosted_nodes"):
        if getattr(card, name) != actual[name]:
            attacked = f"{name} {getattr(card, name)}"
            raise BadSetting(f"the run attacked a model with {attacked}, but {victim} has {actual[name]}")
    # A card cannot identify weights, and a folder may have been renamed.
    if card.name not in (victim.name, victim.resolve().name):
        logging.getLogger(__name__).warning("warning: the run attacked %s, not %s", card.name, victim.name)


def usable(share: float, model: Card | Spec) -> float:
    """With two classes, a surrogate that is always wrong is a perfect one."""
    return max(share, 1 - share) if (model.kind, model.classes) == ("classes", 2) else share
