"""Asking a suspect: a model that runs here, or an Oracle, such as somebody else's server."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gmlaas_attacker.oracle import Oracle, Transport
from gmlaas_server.defenses.tracing import hops_of
from gmlaas_server.inference.predictor import Predictor
from gmlaas_shared.backbones import Spec
from gmlaas_shared.card import Card, InputSchema
from gmlaas_shared.errors import BadSetting, GmlaasError, Invalid, TooLarge, Unsupported
from gmlaas_shared.models.folder import load_model, load_untrusted
from gmlaas_shared.query import Answer, Floats, Query

BATCH = 128  # items in one forward pass
EDGE_BYTES = 32  # of its ends, type and weight

# The scores of each query's first row, or None where there is no answer. Labels alone are 1 and -1.
Scores = list[Floats | None]


def open_folder(path: Path, victim: Predictor, *, trust: bool) -> Predictor:
    """A model's folder or a run's, on the victim's hosted graph."""
    folder = run if (run := path / "surrogate").is_dir() else path
    try:
        network = load_model(folder) if trust else load_untrusted(folder)
    except Unsupported as error:
        raise Unsupported(f"{error}. If you trust it, give --trust") from None
    require_same_inputs(str(path), network.spec, victim.network.spec)
    return Predictor(network, victim.data.for_model(network.spec))


def require_same_inputs(name: str, suspect: Spec | Card, victim: Spec) -> None:
    for field in ("task", "features", "kind"):
        if (own := getattr(suspect, field)) != (wanted := getattr(victim, field)):
            raise BadSetting(f"{name} has {field} {own}, but the victim has {wanted}")
    for field in set(suspect.edge_inputs) - set(victim.edge_inputs):
        raise BadSetting(f"{name} takes {field}, which the victim was never sent")


def first_rows(model: Predictor, queries: Sequence[Query]) -> Floats:
    """The logits of each query's first row."""
    spec = model.network.spec
    hosted = [i for i, query in enumerate(queries) if query.x is None]
    others = [i for i, query in enumerate(queries) if query.x is not None]
    size = BATCH if model.network.shares_batches else 1
    logits = np.empty((len(queries), spec.classes), np.float32)
    for group in [hosted, *(others[start : start + size] for start in range(0, len(others), size))]:
        if parts := [_for_model(queries[i], spec) for i in group]:
            firsts = np.cumsum([0, *(part.rows for part in parts[:-1])])
            logits[group] = model.logits(Query.join(parts))[firsts]
    return np.nan_to_num(logits)


def as_labels(scores: Floats, multi_label: bool) -> Floats:
    chosen = scores > 0 if multi_label else np.arange(scores.shape[-1]) == scores.argmax(-1)[..., None]
    return np.where(chosen, np.float32(1), np.float32(-1))


class Client:
    """The Oracle of a server. Each query that it is given already fits the server's limits."""

    def __init__(self, transport: Transport) -> None:
        self._transport, self.card = transport, transport.card

    def ask(self, query: Query) -> Answer:
        return self._transport.send(query, uuid.uuid4().hex)[0]


def ask_oracle(
    oracle: Oracle, victim: Predictor, queries: Sequence[Query], notice: Callable[[str], None]
) -> Scores:
    """One query at a time, for as long as the suspect answers. Each is asked once."""
    card, hosted_graph = oracle.card, replace(victim.data.graph, pairs=None).query()
    answers: dict[str, Floats | None] = {}
    digests = [query.digest() for query in queries]
    failure: GmlaasError | None = None
    for digest, query in zip(digests, queries, strict=True):
        if digest in answers:
            continue
        if query.x is None and card.hosted_nodes != hosted_graph.node_count:
            query = on_graph(query, hosted_graph)
        try:
            answers[digest] = _scores(oracle.ask(_within_limits(query, card, hops_of(victim))), card)
        except (Invalid, TooLarge) as error:  # it may still answer the others
            answers[digest], failure = None, error
        except GmlaasError as error:
            failure = error
            break
    answered = sum(scores is not None for scores in answers.values())
    if failure and not answered:
        raise failure
    if failure:
        notice(f"The suspect answered only {answered:,} of {len(set(digests)):,} probes: {failure}")
    return [answers.get(digest) for digest in digests]


def on_graph(ids: Query, hosted_graph: Query) -> Query:
    """A query by id, with the hosted graph as its own."""
    return replace(hosted_graph, targets=ids.nodes, pairs=ids.pairs)


def _within_limits(query: Query, card: Card, hops: int) -> Query:
    if query.x is None:
        return query
    limits = card.limits
    nodes = min(limits.max_nodes, limits.max_body_bytes // 2 // (4 * card.features))
    if card.task == "node" and not limits.targets:
        nodes = min(nodes, limits.max_rows)
    edges = min(limits.max_edges, limits.max_body_bytes // 3 // (EDGE_BYTES + 4 * card.edge_features))
    part = _for_model(query.neighbourhood(0, hops, max(1, nodes), edges), card)
    return replace(part, targets=np.zeros(1, np.int64) if card.task == "node" and limits.targets else None)


def _for_model(query: Query, schema: InputSchema) -> Query:
    """A surrogate may ignore edge fields that the victim reads."""
    unread: dict[str, Any] = {name: None for name in query.edge_fields() if name not in schema.edge_inputs}
    return replace(query, **unread).completed(schema)


def _scores(answer: Answer, card: Card) -> Floats:
    if card.kind == "labels":
        return np.asarray(2 * answer.labels[0] - 1, np.float32)
    if answer.probs is not None and answer.probs[0].argmax() == answer.labels[0]:
        return np.asarray(np.log(answer.probs[0].clip(min=1e-30)))
    return np.where(np.arange(card.classes) == answer.labels[0], np.float32(1), np.float32(-1))
