"""Extraction by finite differences around a few forged nodes."""

from collections.abc import Iterator

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from gmlaas_attacker.attacks import Attack, Pool, Situation, Step, Variant
from gmlaas_attacker.oracle import Oracle
from gmlaas_attacker.queries.matched_graphs import MatchedGraphs
from gmlaas_attacker.queries.statistics import Statistics
from gmlaas_attacker.queries.targets import ask_probs
from gmlaas_attacker.surrogates.building import linear_gcn
from gmlaas_attacker.tactics.relay import ROUNDING
from gmlaas_shared.errors import BadSetting
from gmlaas_shared.graphs.tensors import query_of

FEWEST = 4  # queries for each key
BURNT = 64  # rows of a key's last request
RIDGE = 0.02  # against a feature's mean energy


class NearCopies(Attack, frozen=True):
    """Give each key one forged node, and ask about copies of it with a few features switched on or off.

    A server that counts near copies once judges little but that node, so a key with a lucky one lasts.
    At the end each key sends its node among plain forgeries. If the answer changes then, the key had lasted.
    The surrogate is linear, and is fitted to those keys' answers, or to all if there is no such key.
    """

    summary = "gives each key one forged input, and asks about slightly edited copies of it"
    knowledge = "statistics"

    keys: PositiveInt = Field(default=1, description="In the key file. They take turns, a request each.")
    rows: PositiveInt = Field(default=1, description="Copies in a request.")
    edits: PositiveInt = Field(default=1, description="Features switched in a copy.")

    @classmethod
    def variants(cls, situation: Situation) -> Iterator[Variant]:
        share = min(situation.budget // situation.keys, situation.queries_per_key)
        if situation.judges_keys and situation.task in cls.tasks and share >= FEWEST:
            yield Variant(settings={"keys": situation.keys, "rows": 32, "edits": 3})

    def run(self, oracle: Oracle, budget: int, pool: Pool | None) -> Iterator[Step]:
        assert pool is not None
        card, share = oracle.card, budget // self.keys
        if share < FEWEST:
            raise BadSetting(
                f"near-copies needs {FEWEST} queries for each of {self.keys} keys, not {budget} in all"
            )
        # A request that is split would shift the keys' turns.
        rows, burnt = min(self.rows, card.limits.max_rows), min(BURNT, share // 4, card.limits.max_rows)
        known, count = Statistics.of(pool, 1), share - burnt - 1
        matched, typical = MatchedGraphs(known, card), known.values.median(0).values
        bases = matched.draw_nodes(self.keys).x
        # Every feature is switched once before any is switched again.
        passes = -(-self.keys * count * self.edits // card.features)
        order = torch.cat([torch.randperm(card.features) for _ in range(passes)])
        edits = order[: self.keys * count * self.edits].view(self.keys, count, self.edits)
        switched = (typical * (bases == 0)).gather(1, edits.flatten(1)).view_as(edits)

        def copies(key: int, part: slice = slice(None)) -> Tensor:
            chosen = edits[key, part]
            return bases[key].expand(len(chosen), -1).scatter(1, chosen, switched[key, part])

        probs = torch.empty(self.keys, count, card.classes)
        for part in (slice(start, start + rows) for start in range(0, count, rows)):
            for key in range(self.keys):
                probs[key, part] = _ask(oracle, copies(key, part))
        before = torch.cat([_ask(oracle, base[None]) for base in bases])
        cover = matched.draw_nodes(burnt).x[1:]
        after = torch.stack([_ask(oracle, torch.cat([base[None], cover]))[0] for base in bases])
        changed = (before - after).abs().amax(1) > ROUNDING
        lasted = (changed & after.any(1)).nonzero()[:, 0].tolist()

        # The floor follows how coarse the answers are.
        logits = (probs + (probs[probs > 0].min() / 2).clamp(min=1e-30)).log()
        answered = probs.any(2)
        weights = _slopes(
            (copies(key)[answered[key]], logits[key, answered[key]]) for key in lasted or range(self.keys)
        )
        mean = known.frequencies[0] * known.values.mean(0)  # where the surrogate is undecided
        yield Step(linear_gcn(weights.T, -mean @ weights), {"lasted": len(lasted)})


def _ask(oracle: Oracle, x: Tensor) -> Tensor:
    return ask_probs(oracle, query_of(x=x))


def _slopes(groups: Iterator[tuple[Tensor, Tensor]]) -> Tensor:
    """Ridge regression of logits on features, with an intercept for each group."""
    gram, moments = torch.zeros(()), torch.zeros(())
    for x, logits in groups:
        x = x - x.mean(0)
        gram, moments = gram + x.T @ x, moments + x.T @ (logits - logits.mean(1, keepdim=True))
    ridge = RIDGE * gram.diagonal().mean() + 1e-12
    weights: Tensor = torch.linalg.solve(gram + ridge * torch.eye(len(gram)), moments)
    return weights
