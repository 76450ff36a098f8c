"""Several queries as one."""

from collections.abc import Sequence

import numpy as np

from gmlaas_shared.query import Query


def merge(queries: Sequence[Query]) -> Query:
    """The disjoint union, with rows in order. No built-in backbone lets one component affect another."""
    if len(queries) == 1:
        return queries[0]
    if queries[0].x is None:  # then all are pairs on the hosted graph
        return Query(pairs=np.concatenate([query.arrays()["pairs"] for query in queries], 1, dtype=np.int64))
    xs, edges, pairs, batch = [], [], [], []
    nodes = graphs = 0
    for query in queries:
        assert query.x is not None
        xs.append(query.x)
        edges.append(query.edges + nodes)
        if query.pairs is not None:
            pairs.append(query.pairs + nodes)
        if query.batch is not None:
            batch.append(query.batch + graphs)
            graphs += query.rows
        nodes += len(query.x)
    return Query(
        x=np.concatenate(xs),
        edge_index=np.concatenate(edges, axis=1),
        pairs=np.concatenate(pairs, axis=1) if pairs else None,
        batch=np.concatenate(batch) if batch else None,
    )
