"""Scoring a run's checkpoints against the undefended victim. Attacks never see these scores."""

from pathlib import Path
from typing import Literal

import torch
from pydantic import BaseModel
from torch import Tensor

from gmlaas_attacker.journal import Traffic
from gmlaas_attacker.runfolder import checkpoints, read_run
from gmlaas_shared.backbones import Network
from gmlaas_shared.datasets import stored_dataset
from gmlaas_shared.errors import GmlaasError
from gmlaas_shared.modelfile import load_model

Split = Literal["test", "val"]


class Score(BaseModel, frozen=True):
    queries: int
    fidelity: float  # agreement with the victim
    accuracy: float  # agreement with the true labels


class Evaluation(Score, frozen=True):
    """The last checkpoint's score, with what it should be read against."""

    method: str
    status: str
    victim_accuracy: float
    majority_rate: float  # the accuracy of always answering the commonest true class
    majority_fidelity: float  # the fidelity of always answering the victim's commonest class
    best_fidelity: float  # of any checkpoint, by which a defense is judged
    seconds: float
    server_queries: int | None
    traffic: Traffic | None
    checkpoints: list[Score]


class Referee:
    """The victim's own answers on one split of its data."""

    def __init__(self, victim: Path, split: Split = "test") -> None:
        self.data, model = stored_dataset(victim), load_model(victim)
        self.spec = model.spec
        self.rows = self.data.test if split == "test" else self.data.val
        self.truth = self.data.y[self.rows]
        self.answers = self.logits(model).argmax(1)

    @torch.no_grad()
    def logits(self, model: Network) -> Tensor:
        logits: Tensor = model(**self.data.inputs())[self.rows]
        return logits

    def score(self, queries: int, surrogate: Network) -> Score:
        labels = self.logits(surrogate).argmax(1)
        return Score(
            queries=queries, fidelity=_share(labels == self.answers), accuracy=_share(labels == self.truth)
        )


def evaluate(run: Path | str, victim: Path | str, *, split: Split = "test") -> Evaluation:
    """Score every checkpoint of the run folder `run` on the data stored with `victim`."""
    record, saved = read_run(Path(run)), checkpoints(Path(run))
    if not saved:
        raise GmlaasError(f"{run} has no checkpoint yet; continue it with `gmlaas attack --resume`")
    referee = Referee(Path(victim), split)
    for name in ("task", "features", "classes"):
        attacked, given = getattr(record.card, name), getattr(referee.spec, name)
        if attacked != given:
            raise GmlaasError(f"{run} attacked a model with {name} {attacked}, but {victim} has {given}")
    scores = [referee.score(queries, load_model(path)) for queries, path in saved.items()]
    # With two classes, a clone that is always wrong is a perfect one.
    inverted = [1 - score.fidelity for score in scores if record.card.classes == 2]
    return Evaluation(
        **scores[-1].model_dump(),
        method=record.plan.method,
        status=record.status,
        victim_accuracy=_share(referee.answers == referee.truth),
        majority_rate=_share(referee.truth == referee.truth.mode().values),
        majority_fidelity=_share(referee.answers == referee.answers.mode().values),
        best_fidelity=max([score.fidelity for score in scores] + inverted),
        seconds=record.seconds,
        server_queries=record.server_queries,
        traffic=record.traffic,
        checkpoints=scores,
    )


def _share(hits: Tensor) -> float:
    return int(hits.sum()) / len(hits)
