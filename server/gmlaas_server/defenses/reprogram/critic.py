"""A classifier of real graphs against outliers, for what a distance misses."""

from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gmlaas_server.defense_parts.outliers import draw_outliers
from gmlaas_server.defenses.reprogram.similarity import known_rows
from gmlaas_server.offline.training import descend
from gmlaas_shared.datasets import Dataset
from gmlaas_shared.graphs.tensors import Graph
from gmlaas_shared.query import Query

WIDTH, STEPS, BATCH = 64, 300, 128
ROUNDS, GRAPHS = 16, 24


class Critic(nn.Module):
    """Two classifiers, each trained on half of the real graphs, so that the other half can calibrate it."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.first = nn.Linear(inputs, 2 * WIDTH)
        self.second = nn.Parameter(torch.randn(2, WIDTH) / WIDTH)

    def forward(self, vectors: Tensor) -> Tensor:
        """Each one's log-odds of an outlier, [graphs, 2]."""
        logits: Tensor = (self.first(vectors).relu().view(-1, 2, WIDTH) * self.second).sum(2)
        return logits

    def learn(self, real: Tensor, fake: Tensor) -> Tensor:
        """Returns each real graph's log-odds, from the classifier that has not seen it."""

        def loss(step: int) -> Tensor:
            rows = torch.randint(len(real), (BATCH,))
            own = self(real[rows] + 0.1 * torch.randn(BATCH, real.shape[1])).gather(1, rows[:, None] % 2)
            return F.softplus(own).mean() + F.softplus(-self(fake[torch.randint(len(fake), (BATCH,))])).mean()

        descend(torch.optim.AdamW(self.parameters(), lr=0.01, weight_decay=0.1, fused=True), loss, STEPS)
        odds: Tensor = self.requires_grad_(False)(real)
        return odds.gather(1, 1 - torch.arange(len(real))[:, None] % 2)[:, 0]


def fakes(data: Dataset, pool: Graph | None) -> Iterator[Query]:
    """Outliers, and near misses: real graphs with other features, and foreign graphs with real ones."""
    real = data.graph.take(known_rows(data))
    for _ in range(ROUNDS):
        generated, foreign = (draw_outliers(data, source) for source in (None, pool))
        own = real.take(torch.randint(real.rows, (GRAPHS,)))
        swapped = own.x.clone()  # as in a dataset that numbers its node labels otherwise
        columns = (own.x.abs().mean(0) + 1e-9).multinomial(min(2, own.x.shape[1]))
        swapped[:, columns] = own.x[:, columns.flip(0)]
        mixed = [
            replace(each, x=real.x[torch.randint(len(real.x), (len(each.x),))]) for each in (own, foreign)
        ]
        yield Graph.join([generated, foreign, replace(own, x=swapped), *mixed]).query()
