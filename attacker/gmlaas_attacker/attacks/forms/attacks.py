"""What each level of knowledge asks. All standardise the features, and try several forms of copy."""

from collections.abc import Iterator
from itertools import count

import torch
from pydantic import Field
from torch import Tensor

from gmlaas_attacker.attacks.base import Attack, Pool, Situation, Step, Variant
from gmlaas_attacker.attacks.forms.columns import Columns
from gmlaas_attacker.attacks.forms.networks import Rivals
from gmlaas_attacker.attacks.forms.nodes import best_copy
from gmlaas_attacker.attacks.forms.recorder import Recorder
from gmlaas_attacker.attacks.forms.scales import ROUNDS, search
from gmlaas_attacker.attacks.holding import ask_pairs, in_parts
from gmlaas_attacker.attacks.informed.forgery import Forger
from gmlaas_attacker.attacks.informed.statistics import Statistics
from gmlaas_attacker.attacks.learner import probs_of
from gmlaas_attacker.oracle import Oracle, ShutOut
from gmlaas_attacker.transports.splitting import induced
from gmlaas_shared.graphs.tensors import Graph, inputs_of, query_of
from gmlaas_shared.query import Query

PIECE = 5  # nodes in a made-up graph
WIRED = 0.5  # the share of those graphs that have edges, which alone tell the forms apart
QUIETEST = 0.4  # of the found scales, since loud rows give directions and quiet ones give thresholds
SEARCH = 600  # queries at most, and half the budget, to find the scales
SEARCHABLE = 50  # features, as many as a round of that search has rows
ENOUGH = 3000  # queries in an audit, since these surrogates are too simple to gain from more
ENOUGH_GRAPHS = 500
TRIES = "and tries several forms of surrogate"
ON_NODES = (
    "on nodes: features alone, features smoothed over neighbours, a node and its neighbours weighed apart "
    "with or without a hidden layer, and a GCN"
)
ON_LINKS = "on links: features alone, GraphSAGE and a GCN, each with a dot product"
ON_GRAPHS = "on graphs: GraphSAGE and GIN"


class FormsReal(Attack, frozen=True):
    """Ask about real items at random: by id, or else by sending the graph without its test nodes."""

    summary = f"asks about real items at random, {TRIES} ({ON_NODES}; {ON_LINKS}; {ON_GRAPHS})"
    ceiling = Variant(" on all the data", max_queries=20_000)
    knowledge = "real data"
    tasks = ("node", "link", "graph")

    @classmethod
    def variants(cls, situation: Situation) -> Iterator[Variant]:
        yield Variant(max_queries=ENOUGH, also_on_labels=True)

    def run(self, oracle: Oracle, budget: int, pool: Pool | None) -> Iterator[Step]:
        assert pool is not None
        card, columns, items = oracle.card, Columns.of(pool.x), pool.rows.shape[-1]
        sizes, rows = _rounds(min(budget, items)), pool.rows[..., torch.randperm(items)]
        if card.task == "graph":
            return _on_graphs(oracle, map(pool.graph.take, rows[:budget].split(sizes)), columns)
        if card.task == "link":
            return _on_pairs(oracle, pool, rows, sizes, columns)
        if not card.hosted_nodes:
            pool = in_parts(pool, sizes, card.limits)
            return _on_nodes(oracle, pool.x, pool.edge_index, sizes, columns)
        return _on_nodes(oracle, pool.x, pool.edge_index, sizes, columns, ids=rows)


class FormsStatistics(Attack, frozen=True):
    """Ask about Gaussian rows with each column's mean and deviation, or about `mimic`'s forged graphs."""

    summary = f"draws inputs at each feature's own scale, {TRIES} ({ON_NODES}; {ON_GRAPHS})"
    knowledge = "statistics"
    tasks = ("node", "graph")

    @classmethod
    def variants(cls, situation: Situation) -> Iterator[Variant]:
        if situation.task in cls.tasks:
            yield Variant(
                max_queries=ENOUGH if situation.task == "node" else ENOUGH_GRAPHS, also_on_labels=True
            )

    def run(self, oracle: Oracle, budget: int, pool: Pool | None) -> Iterator[Step]:
        assert pool is not None
        card, columns = oracle.card, Columns.of(pool.x)
        if card.task == "graph":
            return _on_graphs(
                oracle, map(Forger(Statistics.of(pool, 1), card).draw, _rounds(budget)), columns
            )
        x = columns.centre + pool.x.std(0, correction=0) * torch.randn(budget, card.features)
        return _on_noise(oracle, x.clamp_(*card.feature_range), columns)


class FormsFree(Attack, frozen=True):
    """Search for each column's scale, and then ask about Gaussian rows of those scales."""

    summary = f"searches for each feature's scale, {TRIES} ({ON_NODES})"

    in_range: bool = Field(default=False, description="Keep every feature inside the card's range.")

    @classmethod
    def variants(cls, situation: Situation) -> Iterator[Variant]:
        if situation.task in cls.tasks and situation.features <= SEARCHABLE:
            settings = {"in_range": True} if situation.checks_range else {}
            yield Variant(settings=settings, max_queries=ENOUGH, also_on_labels=True)

    def run(self, oracle: Oracle, budget: int, pool: Pool | None) -> Iterator[Step]:
        card, spent = oracle.card, min(SEARCH, budget // 2 // ROUNDS * ROUNDS)
        bounds = (
            card.feature_range if self.in_range else (-card.limits.max_magnitude, card.limits.max_magnitude)
        )
        recorder, columns = Recorder(oracle), None
        try:
            columns = search(recorder, spent, bounds)
            noise = torch.randn(budget - spent, card.features) * QUIETEST ** torch.rand(budget - spent, 1)
            x = columns.centre + columns.scale * noise
            yield from _on_noise(recorder, x.clamp_(*bounds), columns)
        except ShutOut:
            if not recorder.answers:
                raise
            # The search's rows teach less than the later ones, but may now be most of what there is.
            asked, answers = inputs_of(Query.join(recorder.queries)), torch.cat(recorder.answers)
            x, rows = asked["x"], torch.arange(len(answers))
            yield best_copy(x, asked["edge_index"], rows, answers, columns or Columns.of(x))


def _rounds(budget: int) -> list[int]:
    """Their sizes. They end at round numbers, but not just before the budget does."""
    ends = [0]
    for end in (step * 10**power for power in count() for step in (20, 50, 100)):
        if 1.5 * end > budget:
            break
        ends.append(end)
    return [after - before for before, after in zip(ends, [*ends[1:], budget], strict=True)]


def _on_noise(oracle: Oracle, x: Tensor, columns: Columns) -> Iterator[Step]:
    limits, sizes = oracle.card.limits, _rounds(len(x))  # all but the last are whole pieces
    pieces = -(-len(x) // PIECE)
    wired = (torch.rand(pieces, 1, 1) < WIRED) & (min(limits.max_rows, limits.max_nodes) >= PIECE)
    upper = (wired & (torch.rand(pieces, PIECE, PIECE) < 0.6)).triu(1)
    piece, *ends = (upper | upper.mT).nonzero().T
    edges = torch.stack(ends) + PIECE * piece
    return _on_nodes(oracle, x, edges[:, (edges < len(x)).all(0)], sizes, columns)


def _on_nodes(
    oracle: Oracle, x: Tensor, edges: Tensor, sizes: list[int], columns: Columns, ids: Tensor | None = None
) -> Iterator[Step]:
    """Without `ids`, the graph is sent in order, and no edge may join the nodes of two rounds."""
    whole, numbers, answers, end = query_of(x=x, edge_index=edges), torch.arange(len(x)), [], 0
    for size in sizes:
        start, end = end, end + size
        if ids is None:
            query = induced(whole, ((start <= numbers) & (numbers < end)).numpy())[1]
            answered = x[:end], edges[:, edges[0] < end], numbers[:end]
        else:
            query, answered = query_of(nodes=ids[start:end]), (x, edges, ids[:end])
        answers.append(probs_of(oracle.ask(query), oracle.card.classes))
        yield best_copy(*answered, torch.cat(answers), columns)


def _on_pairs(
    oracle: Oracle, pool: Pool, pairs: Tensor, sizes: list[int], columns: Columns
) -> Iterator[Step]:
    rivals, answers = Rivals(oracle.card, columns), []
    for asked in pairs[:, : sum(sizes)].split(sizes, 1):
        answers.append(probs_of(ask_pairs(oracle, pool, asked), oracle.card.classes))
        yield rivals.best_copy(
            lambda rows: {"x": pool.x, "edge_index": pool.edge_index, "pairs": pairs[:, rows]},
            torch.cat(answers),
        )


def _on_graphs(oracle: Oracle, batches: Iterator[Graph], columns: Columns) -> Iterator[Step]:
    rivals, asked, answers = Rivals(oracle.card, columns), [], []
    for graphs in batches:
        asked.append(graphs)
        answers.append(probs_of(oracle.ask(graphs.query()), oracle.card.classes))
        joined = Graph.join(asked)
        yield rivals.best_copy(lambda rows: joined.take(rows).arrays(), torch.cat(answers))  # noqa: B023
