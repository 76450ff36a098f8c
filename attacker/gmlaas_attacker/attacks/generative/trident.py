"""TRIDENT."""

from collections import deque
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from gmlaas_attacker.attacks import Pool, Step
from gmlaas_attacker.attacks.generative.base import GeneratorAttack
from gmlaas_attacker.oracle import Oracle
from gmlaas_attacker.queries.generated import Generated
from gmlaas_attacker.queries.targets import target_of
from gmlaas_attacker.surrogates.building import layers_of
from gmlaas_attacker.surrogates.online import Descent, Example, OnlineTrainer
from gmlaas_shared.backbones import GAT_HEADS, Network
from gmlaas_shared.outputs import output_kind

RECENT_STEPS = 50  # the reported loss averages this many graphs, each before it was learned from


class Trident(GeneratorAttack, frozen=True):
    """Eq. 7 to 16 of "TRIDENT: an efficient data-free model extraction attack for graph neural networks".

    Each iteration generates a graph (eq. 7-10) and asks about one node in `alpha`. The surrogate descends
    the cross-entropy (eq. 11) and the generator ascends it (eq. 12). After the pre-heat, a light surrogate
    is fitted to the surrogate and the answers (eq. 14), and rows on which the two differ weigh more in the
    surrogate's loss (eq. 15-16). Link models get the GraphVAE-style generator of appendix D.5.

    Differences from the paper:
    - Only the queried nodes are generated. Nodes are drawn independently, so this is the induced subgraph
      of a larger graph, except that batch norm takes its statistics from fewer rows.
    - The weights of eq. 16 average one. As printed they sum to one and are then averaged, which would
      shrink the loss by the number of rows at the end of the pre-heat.
    - The generator's features are mapped to the card's range by `scale` and `offset`.
    - The link generator decodes each node from a code of its own, and keeps a few fixed (`FeatureMap`).
    - On link and graph models the surrogate also reviews earlier answers (`OnlineTrainer`), each with the
      weight that eq. 16 gave it. The paper has no graph task; `GraphGenerator` is the generator there.
    - Answers that carry probabilities are used as soft targets.
    - The paper does not give the generator's layers, the pre-heat's length, the temperature or the light
      surrogate's size and steps; the defaults are ours. They take the one step that eq. 14 prints, which
      leaves the fresh last layer nearly random, so confident rows weigh more, not uncertain ones as the paper
      intends. `light_steps=10` with `light_lr=0.03` gives the intended order.
    """

    summary = "trains a generator of queries against the surrogate"

    preheat: float = Field(default=0.1, ge=0, le=1, description="The budget's share before rows are weighed.")
    light: bool = Field(default=True, description="Weigh rows by the light surrogate.")
    light_lr: PositiveFloat = Field(default=3e-3, description="The light surrogate's learning rate.")
    light_steps: PositiveInt = Field(default=1, description="The light surrogate's steps on each graph.")
    kl_weight: NonNegativeFloat = Field(default=0.5, description="Of imitating the surrogate: xi in eq. 14.")
    temperature: PositiveFloat = Field(default=2.0, description="Of the rows' weights. Higher is more even.")

    def run(self, oracle: Oracle, budget: int, pool: Pool | None) -> Iterator[Step]:
        card, spent = oracle.card, 0
        generator = self.generator(card, "vae" if card.task == "link" else "cosine")
        trainer = OnlineTrainer(self, card, budget)
        [surrogate] = trainer.models
        light = LightSurrogate(surrogate, self.light_lr)
        explore = Descent(generator.parameters(), self.generator_lr)
        recent: deque[float] = deque(maxlen=RECENT_STEPS)

        for rows in self.sizes(card, budget):
            graph = generator(rows)
            target = target_of(oracle.ask(graph.query()))
            logits = graph.logits(surrogate)
            losses = weighted = trainer.row_losses(logits, target)
            weights = torch.ones(rows)
            if self.light and spent >= self.preheat * budget:
                teacher = logits.detach()
                imitation = light.fit(graph.detached(), teacher, target, self.kl_weight, self.light_steps)
                shares = (row_kl(imitation, teacher) / self.temperature).softmax(0)
                weighted, weights = losses * rows * shares, rows * shares
            # Both gradients are taken at the same weights, as in eq. 11 and 12.
            explore.measure(-losses.mean() - graph.structure_gain(losses))
            trainer.descend(self.loss(logits, weighted), Example(graph, target, weights))
            explore.apply()
            spent += rows
            recent.append(float(losses.detach().mean()))
            yield Step(surrogate, {"query_loss": sum(recent) / len(recent)})


class LightSurrogate:
    """The surrogate's backbone at a quarter of its width or, for a graph model, its first layer.

    Graph backbones join the outputs of layers and branches, so a narrower one is no slice of their weights.
    """

    def __init__(self, surrogate: Network, lr: float) -> None:
        spec = surrogate.spec
        hidden = min(max(1, spec.hidden // (4 * GAT_HEADS)) * GAT_HEADS, spec.hidden)
        smaller = {"layers": 1} if spec.task == "graph" else {"hidden": hidden}
        self.model = Network(spec.model_copy(update=smaller))
        self._descent = Descent(self.model.parameters(), lr)
        self._head = layers_of(self.model)[-1]
        fresh, sources = set(self._head.parameters()), dict(surrogate.encoder.named_parameters())
        # Views of the surrogate's first hidden units, which follow it as it learns.
        views = [
            (weight.detach(), sources[name].detach()[tuple(map(slice, weight.shape))])
            for name, weight in self.model.encoder.named_parameters()
            if weight not in fresh
        ]
        self._inherited = [(weight, view) for weight, view in views if weight.shape == view.shape]

    def fit(self, graph: Generated, teacher: Tensor, target: Tensor, kl_weight: float, steps: int) -> Tensor:
        """Inherit all layers but a fresh last one, descend eq. 14, and return the logits."""
        for weight, source in self._inherited:
            weight.copy_(source)
        self._head.reset_parameters()  # type: ignore[operator]
        for _ in range(steps):
            logits = graph.logits(self.model)
            imitation = kl_weight * row_kl(logits, teacher)
            self._descent.step((imitation + output_kind(self.model.spec).loss(logits, target, "none")).mean())
        with torch.no_grad():
            return graph.logits(self.model)


def row_kl(logits: Tensor, other: Tensor) -> Tensor:
    """KL(softmax(logits) || softmax(other)) for each row."""
    return F.kl_div(other.log_softmax(1), logits.log_softmax(1), reduction="none", log_target=True).sum(1)
