"""The attack where probes cannot be moved to a tie, and are selected instead: on whole graphs, on coded
columns and edge fields, and for answers other than one class."""

from collections.abc import Iterator

from gmlaas_attacker.attacks import Step
from gmlaas_attacker.oracle import Oracle
from gmlaas_attacker.queries.pieces import with_some_rows
from gmlaas_attacker.queries.random_graphs import random_graphs
from gmlaas_attacker.surrogates.contest import Contest, in_rounds
from gmlaas_shared.graphs.tensors import Graph

CANDIDATES = 6  # drawn for each graph that is sought
SOUGHT = 0.75  # of a round; the rest is asked as drawn
CHUNK = 250  # rows drawn at once, which bounds the candidates' memory
SAMPLE = 50  # graphs that show the scale of the others
NEIGHBOURHOOD = 12  # nodes at most, for a node or link model


def selecting_steps(oracle: Oracle, budget: int, seeks: bool, use_probs: bool) -> Iterator[Step]:
    card = oracle.card

    def chunk(count: int, contest: Contest) -> Graph:
        if card.task != "graph":
            return with_some_rows(random_graphs(count, card, NEIGHBOURHOOD), count, card)
        sought = int(SOUGHT * count) if seeks and card.kind != "values" else 0
        drawn = [random_graphs(count - sought, card)]
        if sought:
            candidates = random_graphs(CANDIDATES * sought, card)
            drawn.append(candidates.take(contest.closest_ties(candidates, sought)))
        return Graph.join(drawn)

    def draw(count: int, contest: Contest) -> Graph:
        return Graph.join([chunk(min(CHUNK, count - start), contest) for start in range(0, count, CHUNK)])

    return map(Step, in_rounds(oracle, budget, draw, random_graphs(SAMPLE, card), use_probs))
