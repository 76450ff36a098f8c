"""The queries that the start-up line and `/docs` show. They are made from the card alone."""

from typing import Any

from gmlaas_shared.card import Card


def example_features(feature_range: tuple[float, float], features: int) -> list[list[float]]:
    """Two nodes, within the range that `validate` enforces. `guard` does not count them against a key."""
    low, high = feature_range
    return [[min(max(value, low), high)] * features for value in (0, 1)]


def example_queries(card: Card) -> dict[str, dict[str, Any]]:
    """Bodies for `/v1` that this model answers, the shortest first."""
    x = example_features(card.feature_range, card.features)
    graph: dict[str, Any] = {"x": x, "edge_index": [[0, 1], [1, 0]]}
    pair: dict[str, Any] = {"pairs": [[0], [1]]}
    if card.task == "node":
        examples = {"node ids": {"nodes": [0, 1]}, "a subgraph": graph}
    elif card.task == "link":
        examples = {"a pair of node ids": pair, "a pair in a subgraph": graph | pair}
    else:
        examples = {"a graph": graph | {"batch": [0, 0]}}
    return {title: query for title, query in examples.items() if "x" in query or card.hosted_nodes}
