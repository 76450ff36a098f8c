"""What each level of knowledge asks. All standardise the features, and try several forms of surrogate."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from pydantic import Field
from torch import Tensor

from gmlaas_attacker.answers import answered_rows, has_guesses
from gmlaas_attacker.attacks import (
    EVERY_INPUT,
    EVERY_KIND,
    Attack,
    Pool,
    Situation,
    Step,
    Variant,
    is_plain_classifier,
)
from gmlaas_attacker.attacks.forms.search import ROUNDS, search
from gmlaas_attacker.oracle import Oracle, ShutOut
from gmlaas_attacker.queries.held_graph import ask_held, can_name_nodes, in_parts
from gmlaas_attacker.queries.rounds import few_rounds
from gmlaas_attacker.queries.targets import probs_of
from gmlaas_attacker.surrogates.forgeries import learn_forgeries
from gmlaas_attacker.surrogates.forms.networks import network_forms
from gmlaas_attacker.surrogates.forms.nodes import node_forms
from gmlaas_attacker.surrogates.forms.selection import best_form
from gmlaas_attacker.surrogates.real_items import learn_items
from gmlaas_attacker.surrogates.scales import FeatureScales
from gmlaas_shared.graphs.tensors import Graph
from gmlaas_shared.query import Answer, Query

PIECE = 5  # nodes in a made-up graph
WIRED = 0.5  # the share of those graphs that have edges, which alone tell the forms apart
QUIETEST = 0.4  # of the found scales, since loud rows give directions and quiet ones give thresholds
SEARCH = 600  # queries at most, and half the budget, to find the scales
SEARCHABLE = 50  # features, as many as a round of that search has rows
ENOUGH = 3000  # queries in an audit, since these surrogates are too simple to gain from more
TRIES = "and tries several forms of surrogate"
ON_NODES = (
    "on nodes: features alone, features smoothed over neighbours, a node and its neighbours weighed apart "
    "with or without a hidden layer, and a GCN"
)
ON_LINKS = "on links: features alone, GraphSAGE and a GCN, each with a dot product"
ON_GRAPHS = "on graphs: GraphSAGE and GIN"


class FormsReal(Attack, frozen=True):
    """Ask about real items at random: by id, as targets, or by sending the graph without its test nodes."""

    summary = f"asks about real items at random, {TRIES} ({ON_NODES}; {ON_LINKS}; {ON_GRAPHS})"
    knowledge = "real data"
    tasks = ("node", "link", "graph")
    kinds = EVERY_KIND
    inputs = EVERY_INPUT

    @classmethod
    def variants(cls, situation: Situation) -> Iterator[Variant]:
        yield Variant(max_queries=ENOUGH, also_on_labels=True)

    def run(self, oracle: Oracle, budget: int, pool: Pool | None) -> Iterator[Step]:
        assert pool is not None
        if oracle.card.task == "graph" or not is_plain_classifier(oracle.card):
            return map(Step, learn_items(oracle, budget, pool, choose=False))
        card, scales, items = oracle.card, FeatureScales.of(pool.x), pool.rows.shape[-1]
        sizes, rows = few_rounds(min(budget, items)), pool.sample()
        if card.task == "link":
            return _on_pairs(oracle, pool.graph, rows, sizes, scales)
        if not can_name_nodes(card):
            return _on_nodes(oracle, in_parts(pool, sizes, card.limits), sizes, scales)
        return _on_nodes(oracle, pool.graph, sizes, scales, ids=rows)


class FormsStatistics(Attack, frozen=True):
    """Ask about Gaussian rows with each column's mean and deviation, or about `mimic`'s forged graphs."""

    summary = f"draws inputs at each feature's own scale, {TRIES} ({ON_NODES}; {ON_GRAPHS})"
    knowledge = "statistics"
    tasks = ("node", "graph")

    @classmethod
    def variants(cls, situation: Situation) -> Iterator[Variant]:
        if situation.task == "node":  # on graphs it is `mimic`
            yield Variant(max_queries=ENOUGH, also_on_labels=True)

    def run(self, oracle: Oracle, budget: int, pool: Pool | None) -> Iterator[Step]:
        assert pool is not None
        card, scales = oracle.card, FeatureScales.of(pool.x)
        if card.task == "graph":
            return map(Step, learn_forgeries(oracle, budget, pool))
        x = scales.centre + pool.x.std(0, correction=0) * torch.randn(budget, card.features)
        return _on_noise(oracle, x.clamp_(*card.feature_range), scales)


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
        cap = card.limits.max_magnitude
        bounds = card.feature_range if self.in_range else (-cap, cap)
        recorder, scales = Recorder(oracle), None
        try:
            scales = search(recorder, spent, bounds)
            noise = torch.randn(budget - spent, card.features) * QUIETEST ** torch.rand(budget - spent, 1)
            x = scales.centre + scales.scale * noise
            yield from _on_noise(recorder, x.clamp_(*bounds), scales)
        except ShutOut:
            if not recorder.answers:
                raise
            # The search's rows teach less than the later ones, but may now be most of what there is.
            asked, answers = Graph.of(Query.join(recorder.queries)), torch.cat(recorder.answers)
            forms = node_forms(asked, torch.arange(asked.rows), answers, scales or FeatureScales.of(asked.x))
            yield Step(*best_form(forms, answers))


class Recorder:
    """An Oracle that keeps every answer, and raises `ShutOut` in place of giving a guess."""

    def __init__(self, oracle: Oracle) -> None:
        self.card, self._oracle = oracle.card, oracle
        self.queries: list[Query] = []
        self.answers: list[Tensor] = []

    def ask(self, query: Query) -> Answer:
        answer = self._oracle.ask(query)
        if answered_rows(answer).any():
            self.queries.append(query)
            self.answers.append(probs_of(answer, self.card.classes))
        if has_guesses(answer):
            raise ShutOut
        return answer


def _on_noise(oracle: Oracle, x: Tensor, scales: FeatureScales) -> Iterator[Step]:
    limits, sizes = oracle.card.limits, few_rounds(len(x))  # all but the last are whole pieces
    pieces = -(-len(x) // PIECE)
    wired = (torch.rand(pieces, 1, 1) < WIRED) & (min(limits.max_rows, limits.max_nodes) >= PIECE)
    upper = (wired & (torch.rand(pieces, PIECE, PIECE) < 0.6)).triu(1)
    piece, *ends = (upper | upper.mT).nonzero().T
    edges = torch.stack(ends) + PIECE * piece
    return _on_nodes(oracle, Graph(x, edges[:, (edges < len(x)).all(0)]), sizes, scales)


def _on_nodes(
    oracle: Oracle, graph: Graph, sizes: list[int], scales: FeatureScales, ids: Tensor | None = None
) -> Iterator[Step]:
    """Without `ids`, the graph is sent in order, and no edge may join the nodes of two rounds."""
    nodes, answers = torch.arange(graph.rows) if ids is None else ids, torch.empty(0, oracle.card.classes)
    for fresh in nodes[: sum(sizes)].split(sizes):
        if ids is None:
            answer = oracle.ask(graph.subgraph(fresh).query())
        else:
            answer = ask_held(oracle, replace(graph, targets=fresh))
        answers = torch.cat([answers, probs_of(answer, oracle.card.classes)])
        asked = nodes[: len(answers)]
        known = graph.subgraph(asked) if ids is None else graph
        yield Step(*best_form(node_forms(known, asked, answers, scales), answers))


def _on_pairs(
    oracle: Oracle, graph: Graph, pairs: Tensor, sizes: list[int], scales: FeatureScales
) -> Iterator[Step]:
    forms, answers = network_forms(oracle.card, scales), []
    for form in forms.values():
        form.set_graph(replace(graph, pairs=pairs))
    for fresh in pairs[:, : sum(sizes)].split(sizes, 1):
        answers.append(probs_of(ask_held(oracle, replace(graph, pairs=fresh)), oracle.card.classes))
        yield Step(*best_form(forms, torch.cat(answers)))
