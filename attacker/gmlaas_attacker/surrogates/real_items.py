"""A contest on the answers about a pool's own items."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from gmlaas_attacker.oracle import Oracle
from gmlaas_attacker.queries.held_graph import ask_held, can_name_nodes, in_parts
from gmlaas_attacker.queries.pool import Pool
from gmlaas_attacker.queries.rounds import few_rounds
from gmlaas_attacker.queries.targets import ask_wanted, wanted_of
from gmlaas_attacker.surrogates.contest import Contest
from gmlaas_shared.backbones import Network

CANDIDATES = 4  # items weighed for each that is asked, which keeps the choice varied


def learn_items(oracle: Oracle, budget: int, pool: Pool, choose: bool) -> Iterator[Network]:
    """The best network after each round. With `choose`, it asks about items near a tie, else at random."""
    card, contest = oracle.card, Contest(oracle.card, pool.graph)
    sizes = few_rounds(min(budget, pool.rows.shape[-1]))
    if card.task == "node" and not can_name_nodes(card):
        parts = in_parts(pool, sizes, card.limits)
        for fresh in torch.arange(parts.rows).split(sizes):
            asked = replace(parts, targets=torch.arange(int(fresh[-1]) + 1))
            yield contest.learn(asked, ask_wanted(oracle, parts.subgraph(fresh).query()))
        return
    items = pool.with_rows(pool.rows)
    chosen, left = torch.empty(0, dtype=torch.long), torch.arange(items.rows)
    for count in sizes:
        left = left[torch.randperm(len(left))]
        fresh = left[:count]
        if choose:
            fresh = left[contest.closest_ties(items.take(left[: CANDIDATES * count]), count)]
        chosen, left = torch.cat([chosen, fresh]), left[~torch.isin(left, fresh)]
        yield contest.learn(items.take(chosen), wanted_of(ask_held(oracle, items.take(fresh)), card))
