"""The attack on graph models, where a probe is a whole graph and reaches a tie by being selected."""

from collections.abc import Iterator

from gmlaas_attacker.attacks import Step
from gmlaas_attacker.oracle import Oracle
from gmlaas_attacker.queries.random_graphs import random_graphs
from gmlaas_attacker.queries.rounds import rounds
from gmlaas_attacker.surrogates.refitter import RefitSettings, Refitter
from gmlaas_shared.outputs import output_kind

# One sums over neighbours and one averages. Each copies a victim of the other kind badly.
FAMILIES = [RefitSettings(arch="gin", lr=0.01), RefitSettings(arch="inception", hidden=32, lr=0.01)]
DECIDED = 700  # the queries after which only the better family is trained
MEMORY = 0.7  # the share of a family's loss that is carried into the next round
CANDIDATES = 6  # drawn for each graph that is sought
SOUGHT = 0.75  # of a round; the rest is asked as drawn
CHUNK = 250  # graphs asked at once, which bounds the candidates' memory


def graph_steps(oracle: Oracle, budget: int, seeks: bool, use_probs: bool) -> Iterator[Step]:
    refitters, spent = [Refitter(oracle, settings, use_probs) for settings in FAMILIES], 0
    losses = dict.fromkeys(refitters, 0.0)
    for count in rounds(budget):
        leader, *others = refitters
        for start in range(0, count, CHUNK):
            size = min(CHUNK, count - start)
            sought = int(SOUGHT * size) if seeks and spent else 0
            plain = random_graphs(size - sought, oracle.card)
            answers = leader.ask(plain, shared_with=others)
            if sought:
                candidates = random_graphs(CANDIDATES * sought, oracle.card)
                ties = candidates.take(leader.closest_ties(candidates, sought))
                leader.ask(ties, shared_with=others)
            # Judged before training, and not on the leader's own ties, where it would be at its worst.
            for refitter in refitters:
                logits = refitter.logits(plain)
                losses[refitter] += float(output_kind(oracle.card).loss(logits, answers, "none").sum())
        spent += count
        refitters = sorted(refitters, key=losses.__getitem__)[: 1 if spent >= DECIDED else None]
        losses = {refitter: MEMORY * losses[refitter] for refitter in refitters}
        for other in refitters[1:]:
            other.learn()
        yield Step(refitters[0].learn())
