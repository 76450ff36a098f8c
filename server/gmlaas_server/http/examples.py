"""The queries that the start-up line and `/docs` show. They are made from the card alone."""

import math
from typing import Any

from gmlaas_shared.card import Card


def example_features(feature_range: tuple[float, float], features: int) -> list[list[float]]:
    """Two nodes, within the range that `validate` enforces. `guard` does not count them against a key."""
    low, high = feature_range
    return [[min(max(value, low), high)] * features for value in (0, 1)]


def example_queries(card: Card) -> dict[str, dict[str, Any]]:
    """Bodies for `/v1` that this model answers, the shortest first."""
    graph: dict[str, Any] = {
        "x": _coded(example_features(card.feature_range, card.features), card.categories),
        "edge_index": [[0, 1], [1, 0]],
    }
    edge_attr = example_features(card.edge_range or (0, 1), card.edge_features)[0]
    edge_fields = {
        "edge_attr": _coded([edge_attr, edge_attr], card.edge_categories),
        "edge_weight": [1, 1],
        "edge_type": [0, 0],
    }
    graph |= {name: edge_fields[name] for name in card.edge_inputs}
    pair: dict[str, Any] = {"pairs": [[0], [1]]}
    if card.task == "node":
        examples = {"node ids": {"nodes": [0, 1]}, "a subgraph": graph}
        examples["one node of a subgraph"] = graph | {"targets": [0]}
    elif card.task == "link":
        examples = {"a pair of node ids": pair, "a pair in a subgraph": graph | pair}
    else:
        examples = {"a graph": graph | {"batch": [0, 0]}}
    return {title: query for title, query in examples.items() if "x" in query or card.hosted_nodes}


def _coded(rows: list[list[float]], categories: tuple[int, ...]) -> list[list[float]]:
    """With a valid code in each coded column."""
    for row in rows:
        for column, count in enumerate(categories):
            if count:
                row[column] = min(math.ceil(row[column]), count - 1)
    return rows
