"""Guesses at what the server would have said, for an attack that cannot do without an answer."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.utils import scatter

from gmlaas_attacker.attacks import Pool
from gmlaas_shared.backbones import Network
from gmlaas_shared.card import Card
from gmlaas_shared.graphs.tensors import inputs_of
from gmlaas_shared.outputs import output_kind
from gmlaas_shared.query import Answer, Query


class Guesser:
    """Answers as the surrogate does. Before there is one, it picks the class with the nearest mean row,
    and gives zeros for other kinds of answer."""

    def __init__(self, card: Card, pool: Pool | None) -> None:
        self.surrogate: Network | None = None
        self._card, self._kind = card, output_kind(card)
        # Whether the answers have probabilities, which a card made from hints may not say.
        self._scored = False
        self._hosted = pool if pool and pool.is_real(card) else None  # the graph that ids refer to
        self._sums, self._counts = torch.zeros(card.classes, card.features), torch.zeros(card.classes)

    def hear(self, query: Query, answer: Answer) -> None:
        self._scored = answer.probs is not None
        if self.surrogate is None and self._card.kind == "classes":
            labels = torch.tensor(answer.labels)
            self._counts += labels.bincount(minlength=self._card.classes)
            if inputs := self._inputs(query):
                self._sums.index_add_(0, labels, _row_features(inputs))

    @torch.no_grad()
    def guess(self, query: Query) -> Answer:
        inputs = self._inputs(query)
        if inputs and self.surrogate is not None:
            nodes = inputs.pop("nodes", slice(None))
            # A copy, since the attack may have left its own in training mode.
            return self._kind.guess(copy.deepcopy(self.surrogate).eval()(**inputs)[nodes], self._scored)
        if self._card.kind != "classes":
            return self._kind.guess(torch.zeros(query.rows, self._card.classes), self._scored)
        if not inputs:
            scores = self._counts.expand(query.rows, -1)
        else:
            distances = torch.cdist(_row_features(inputs), self._sums / self._counts.clamp(min=1)[:, None])
            scores = -distances.masked_fill(self._counts == 0, torch.inf)
        # A mild preference, which an attack can take the logarithm of.
        return self._kind.guess(F.one_hot(scores.argmax(1), self._card.classes).float(), self._scored)

    def _inputs(self, query: Query) -> dict[str, Tensor] | None:
        """The query with its graph, unless it names ids on a graph that the attacker does not hold."""
        if query.x is not None:
            return inputs_of(query)
        if self._hosted is None:
            return None
        ids = {name: torch.from_numpy(array) for name, array in query.arrays().items()}
        return self._hosted.graph.arrays() | ids


def _row_features(inputs: dict[str, Tensor]) -> Tensor:
    """One vector for each row of the answer."""
    x = inputs["x"].float()
    if "pairs" in inputs:
        return x[inputs["pairs"]].prod(0)
    if "batch" in inputs:
        means: Tensor = scatter(x, inputs["batch"], reduce="mean")
        return means
    return x[inputs.get("nodes", inputs.get("targets", slice(None)))]
