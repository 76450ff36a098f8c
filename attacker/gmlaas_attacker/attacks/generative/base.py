"""The settings of the attacks that ask about synthetic graphs."""

from collections.abc import Iterator

from pydantic import Field, NonNegativeFloat, PositiveFloat

from gmlaas_attacker.attacks import Attack
from gmlaas_attacker.queries.generated import ANCHORS, PAIRS_PER_NODE
from gmlaas_attacker.queries.generators import EdgeRule, GraphGenerator, NodeGenerator
from gmlaas_attacker.surrogates.online import OnlineSettings
from gmlaas_shared.card import Card


class SyntheticAttack(OnlineSettings, Attack, frozen=True):
    """Asks about one small synthetic graph at a time, of `nodes / alpha` nodes.

    A link model is asked about a few pairs for each of them, and a graph model about that many whole graphs.
    """

    tasks = ("node", "link", "graph")

    nodes: int = Field(default=250, ge=2, description="In a generated graph.")
    alpha: float = Field(default=20, ge=1, description="The budget ratio: one node in alpha is asked.")
    scale: PositiveFloat = Field(
        default=0.4, description="The features' deviation, as a share of the card's largest magnitude."
    )
    offset: float = Field(default=0.0, description="The features' mean, in the same unit as scale.")

    def query_rows(self, card: Card) -> int:
        """Rows per query, such that even a complete graph fits the server's limits."""
        anchors, rows_per_node = (ANCHORS, PAIRS_PER_NODE) if card.task == "link" else (0, 1)
        limits, size = card.limits, int(self.nodes / self.alpha) + anchors
        size = min(size, limits.max_rows + anchors, limits.max_nodes, int(limits.max_edges**0.5))
        per_node = 4 * card.features + 16 * rows_per_node * bool(anchors)
        while size > 1 and size * (per_node + 16 * size) + 1024 > limits.max_body_bytes:
            size -= 1
        return max(size - anchors, 1) * rows_per_node

    def sizes(self, card: Card, budget: int) -> Iterator[int]:
        """Rows per query, adding up to the budget."""
        size = self.query_rows(card)
        return (min(size, budget - spent) for spent in range(0, budget, size))


class GeneratorAttack(SyntheticAttack, frozen=True):
    """Trains a generator of those graphs."""

    generator_lr: NonNegativeFloat = Field(default=1e-5, description="The generator's learning rate.")
    tau: float = Field(default=0.5, ge=-1, le=1, description="The cosine above which two nodes are joined.")
    # Without it, features stay near a surface with as few dimensions as the generator's code, and the
    # victim's weights across that surface are never probed.
    skip: NonNegativeFloat = Field(default=1.0, description="Noise added to the generator's features.")

    def generator(self, card: Card, edges: EdgeRule) -> NodeGenerator | GraphGenerator:
        if card.task == "graph":
            return GraphGenerator(card, edges)
        shape = self.model_dump(include={"tau", "skip", "scale", "offset"})
        return NodeGenerator(card, edges, self.query_rows(card), **shape)
