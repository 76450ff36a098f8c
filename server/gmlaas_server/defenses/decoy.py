"""Answering the keys that `guard` would refuse from another model."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import torch
from pydantic import Field
from scipy.sparse import coo_array
from scipy.special import softmax

from gmlaas_server.defenses.base import Context, State
from gmlaas_server.defenses.guard import Guard
from gmlaas_server.defenses.guard.fitting import fit_detector
from gmlaas_server.defenses.guard.items import MAX_REAL
from gmlaas_server.defenses.guard.parts import Array, Part
from gmlaas_server.inference.predictor import Predictor
from gmlaas_shared.datasets import Dataset
from gmlaas_shared.datasets.traffic import RealTraffic
from gmlaas_shared.graphs.tensors import Graph
from gmlaas_shared.protocol.suspicion import Action
from gmlaas_shared.query import Floats, Query

FORMAT_2_OUTLIERS = 0.003  # the default that such fits stored, which gave honest keys false answers


class Decoy(Guard, frozen=True):
    """`guard`, but a flagged key gets false answers that look true. See docs/methods/guard.md."""

    summary = "flags keys that send made-up inputs, and from then on gives them false answers"
    kinds = ("classes",)

    action: Action = Field(default="decoy", description="For a flagged key.")  # type: ignore[assignment]
    outliers: float = Field(
        default=0, ge=0, le=1, description="Items this rare get false answers even before the flag."
    )

    adjustable: ClassVar = Guard.adjustable | {"outliers"}
    _stand_in: "StandIn"
    _hosted: Array | None

    def fit(self, victim: Predictor, pool: Graph | None) -> State:
        random = np.random.default_rng(int(torch.randint(2**62, ())))
        return super().fit(victim, pool) | StandIn.fit(victim, random).state("StandIn")

    def attach(self, victim: Predictor, state: State) -> None:
        self._stand_in = StandIn.load(state, "StandIn")
        self._hosted = self._stand_in.hosted(victim.data)
        outliers = self.outliers
        if "depth" not in state:  # a fit of format 2, which holds another detector
            state = fit_detector(victim, self.missing)
            outliers = 0 if outliers == FORMAT_2_OUTLIERS else outliers
        self._attach_detector(victim, state, outliers)

    def filter(self, query: Query, logits: Floats, context: Context) -> Floats:
        if self.action != "decoy" or not (context.flagged or context.outliers is not None):
            return logits
        false = self._stand_in.logits(query, self._hosted)
        if context.flagged or context.outliers is None:
            return false
        return np.where(context.outliers[:, None], false, logits)


@dataclass(frozen=True)
class StandIn(Part):
    """A random two-hop graph network, which is consistent and easy to learn, so that votes and checks pass.

    On real items its scores are uncorrelated with the victim's answers, so even an inverted surrogate is of
    no use. It gives each class as often, and is as sure, as the victim.
    """

    weights: Array  # [features + 1, width]; the last row is for the degree
    head: Array  # [width, classes]
    bias: Array

    @classmethod
    def fit(cls, victim: Predictor, random: np.random.Generator) -> Self:
        data = victim.data
        rows = random.permutation(data.rows_except(data.test).cpu().numpy())[:MAX_REAL]
        if data.batch is None:
            query = RealTraffic(data, 0).by_id(rows)
        else:
            query = data.graph.take(data.test.new_tensor(rows)).query()
        true = softmax(victim.logits(query), axis=1)
        answers = np.eye(data.classes)[true.argmax(1)]
        weights = random.standard_normal((data.x.shape[1] + 1, 24 + 4 * data.classes), np.float32)
        h = _read(query, _embed(weights, data.graph.query() if query.x is None else query))
        centred = h - h.mean(0)
        related = np.linalg.qr(centred.T @ np.hstack([answers[:, 1:], true[:, 1:]]))[0]
        head = random.standard_normal((h.shape[1], data.classes))
        head -= related @ (related.T @ head)
        head /= (centred @ head).std(0) + 1e-9
        scores, bias = centred @ head, np.zeros(data.classes)
        for _ in range(200):
            given = np.bincount((scores + bias).argmax(1), minlength=data.classes) / len(rows)
            bias += answers.mean(0) - given
        gain = min(
            np.geomspace(0.01, 100, 41),
            key=lambda gain: abs(softmax(gain * (scores + bias), axis=1).max(1).mean() - true.max(1).mean()),
        )
        return cls(weights, gain * head, gain * (bias - h.mean(0) @ head))

    def hosted(self, data: Dataset) -> Array | None:
        return None if data.task == "graph" else _embed(self.weights, data.graph.query())

    def logits(self, query: Query, hosted: Array | None) -> Floats:
        h = _embed(self.weights, query) if query.x is not None or hosted is None else hosted
        return np.asarray(_read(query, h) @ self.head + self.bias, np.float32)


def _embed(weights: Array, query: Query) -> Array:
    assert query.x is not None
    nodes, (source, target) = len(query.x), query.edges
    # Rows are scaled to length 1, so that inputs of any size get varied answers.
    h = query.x @ weights[:-1] / (np.sqrt(np.einsum("ij,ij->i", query.x, query.x))[:, None] + 1e-12)
    adjacency = coo_array((np.ones(len(source), np.float32), (target, source)), (nodes, nodes))
    degrees = 1 + np.bincount(target, minlength=nodes).astype(np.float32)[:, None]
    for _ in range(2):
        h = (h + adjacency @ h) / degrees
    if query.batch is None:
        return np.asarray(h)
    by_degree: Array = np.log(degrees / 3) * weights[-1]
    squashed: Array = np.tanh(h + by_degree)
    return squashed


def _read(query: Query, h: Array) -> Array:
    if query.pairs is not None:
        sources, targets = query.pairs
        first, second = h[sources], h[targets]
        return np.asarray(first * second)
    if query.batch is not None:
        sizes = np.bincount(query.batch)
        sums = np.add.reduceat(h, sizes.cumsum() - sizes)
        return np.asarray(sums / sizes[:, None])
    asked = query.nodes if query.targets is None else query.targets
    return h if asked is None else h[asked]
