"""KnockoffNets: ask about another dataset."""

from collections.abc import Iterator
from typing import ClassVar, Literal

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor

from gmlaas_attacker.attacks import EVERY_INPUT, Attack, Pool, Situation, Step, Variant
from gmlaas_attacker.attacks.knockoff.bandit import Bandit
from gmlaas_attacker.oracle import Oracle
from gmlaas_attacker.queries.edits import GraphSampler, shuffled, swapped, varied
from gmlaas_attacker.queries.pieces import NODES, cut
from gmlaas_attacker.queries.rounds import rounds
from gmlaas_attacker.surrogates.refitter import RefitSettings, Refitter
from gmlaas_shared.card import Card, Task
from gmlaas_shared.errors import Unsupported

PULL = 8  # graphs asked for each choice of the bandit


class Knockoff(RefitSettings, Attack, frozen=True):
    """KnockoffNets (Orekondy et al. 2019), as in Algorithm 1 of the reprogramming paper.

    It differs in these ways. Soft labels are fitted by cross-entropy, as the paper's C.1.2 says, not by the
    squared error of its Algorithm 1. The bandit's classes have no hierarchy, and a pull asks several graphs.
    Once the pool runs out, it asks about edited copies. Where the pool also holds real graphs (C.5.2), half
    of all queries go to those and to their copies. A node or link model is asked about pieces of a graph.
    """

    summary = "asks about another dataset"
    knowledge = "foreign data"
    tasks: ClassVar[tuple[Task, ...]] = ("node", "link", "graph")
    inputs: ClassVar[tuple[str, ...]] = EVERY_INPUT

    strategy: Literal["random", "adaptive"] = Field(
        default="random", description="Take the pool's graphs at random, or from the classes that teach most."
    )
    real: float = Field(default=0.0, ge=0, le=1, description="The share of the victim's data that is held.")
    # For a pool that numbers its node labels unlike the victim: some graphs then get the right numbering.
    shuffle: NonNegativeInt = Field(default=0, description="Shuffle this many of the commonest columns.")

    @classmethod
    def variants(cls, situation: Situation) -> Iterator[Variant]:
        if situation.has_foreign_data:
            yield Variant(also_on_labels=True)

    @property
    def real_share(self) -> float:
        return self.real

    def check(self, name: str, card: Card, pool: Pool | None) -> None:
        super().check(name, card, pool)
        assert pool is not None
        if self.real and not pool.real:
            raise Unsupported(f"{name} is set to hold real graphs, but the pool {pool.name} has none")
        if self.shuffle and any(card.categories):
            raise Unsupported(f"{name} cannot shuffle coded columns, which {card.name} takes")
        if card.task != "graph" and pool.is_real(card):  # its pieces would hold test items
            raise Unsupported(f"{name} needs another graph than the one that {card.name} hosts as its --pool")

    def refitter(self, oracle: Oracle) -> Refitter:
        return Refitter(oracle, self)

    def run(self, oracle: Oracle, budget: int, pool: Pool | None) -> Iterator[Step]:
        assert pool is not None
        refitter = self.refitter(oracle)
        if oracle.card.task == "graph":
            graphs, labelled, edit = pool.graph, pool.rows, varied
        else:
            size = min(NODES, budget, len(pool.x))
            (graphs, labelled), edit, budget = cut(pool.graph, size), swapped, budget // size
        real = GraphSampler(graphs.take(torch.arange(pool.real)), edit) if pool.real else None
        foreign = shuffled(graphs, self.shuffle) if self.shuffle else graphs
        arms = [GraphSampler(foreign.take(rows), edit) for rows in self._arms(pool, labelled)]
        bandit = Bandit(len(arms))
        for count in rounds(budget):
            if real:
                count -= len(refitter.ask(real.draw((count + 1) // 2 if arms else count), real=True))
            _pull(arms, bandit, refitter, count)
            yield Step(refitter.learn())

    def _arms(self, pool: Pool, labelled: Tensor) -> list[Tensor]:
        """The numbers of the foreign graphs: all together, or by the class of their item in `labelled`."""
        rows = torch.arange(pool.real, len(labelled))
        if self.strategy == "random" or pool.classes is None:
            return [rows] if len(rows) else []
        classes = pool.classes[labelled[rows]]
        return [rows[classes == label] for label in classes.unique()]


def _pull(arms: list[GraphSampler], bandit: Bandit, refitter: Refitter, count: int) -> None:
    """Ask about `count` graphs. A class that has run out is not chosen while another has graphs left."""
    if len(arms) == 1 and count:
        refitter.ask(arms[0].draw(count))
        return
    while count:
        unspent = torch.tensor([sampler.left > 0 for sampler in arms])
        arm = bandit.choose(unspent | ~unspent.any())
        graphs = arms[arm].draw(min(PULL, count, arms[arm].left or PULL))
        bandit.update(arm, refitter.ask(graphs), refitter.logits(graphs))
        count -= graphs.rows
