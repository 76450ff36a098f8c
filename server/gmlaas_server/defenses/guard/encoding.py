"""Codes and edge fields as ordinary features of the nodes, which is all that the scorers read."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import coo_array

from gmlaas_shared.card import InputSchema
from gmlaas_shared.query import Floats, Ints, Query

MAX_CODES = 128  # of one column; further ones share their features with these


@dataclass(frozen=True)
class Encoding:
    """A code becomes a feature of its own, so that code 7 is no nearer to 6 than to 50.

    A node also gets the mean of its edges' fields. So edges are measured and fingerprinted with their nodes.
    """

    node_codes: Ints  # for each column of `x`, how many codes it has, or 0
    edge_codes: Ints  # the same for each column of `edge_table`
    edge_inputs: tuple[str, ...]

    @classmethod
    def of(cls, schema: InputSchema, features: int) -> Self:
        edge_codes = list(schema.edge_categories) or [0] * schema.edge_features
        if schema.edge_weights:
            edge_codes.append(0)
        if schema.edge_types:
            edge_codes.append(schema.edge_types)
        node_codes = np.array(schema.categories or [0] * features)
        return cls(node_codes, np.array(edge_codes, np.int64), tuple(schema.edge_inputs))

    @property
    def is_plain(self) -> bool:
        return not (self.edge_inputs or self.node_codes.any())

    def sources(self) -> Ints:
        """The column that each encoded feature comes from. Those of edges follow those of nodes."""
        return np.concatenate([_sources(self.node_codes), len(self.node_codes) + _sources(self.edge_codes)])

    def edge_table(self, query: Query) -> Floats | None:
        """The edge fields that the model takes, side by side."""
        if not self.edge_inputs:
            return None
        if not query.edge_count:
            return np.empty((0, len(self.edge_codes)), np.float32)
        fields = query.edge_fields()
        return np.column_stack([fields[name] for name in self.edge_inputs]).astype(np.float32)

    def encoded(self, query: Query, edge_table: Floats | None) -> Query:
        assert query.x is not None
        if self.is_plain:
            return query
        x = _one_hot(query.x, self.node_codes)
        if edge_table is not None:
            x = np.hstack([x, _means_at_nodes(_one_hot(edge_table, self.edge_codes), query)])
        return Query(x, query.edge_index, targets=query.targets, pairs=query.pairs, batch=query.batch)


def _one_hot(table: Floats, codes: Ints) -> Floats:
    """The ordinary columns, and then a column for each code."""
    coded = codes > 0
    widths = np.minimum(codes[coded], MAX_CODES)
    hot = np.zeros((len(table), widths.sum()), np.float32)
    np.put_along_axis(hot, table[:, coded].astype(np.int64) % widths + widths.cumsum() - widths, 1, axis=1)
    return np.hstack([table[:, ~coded], hot])


def _sources(codes: Ints) -> Ints:
    columns = np.arange(len(codes))
    return np.concatenate([columns[codes == 0], columns.repeat(np.minimum(codes, MAX_CODES))])


def _means_at_nodes(table: Floats, query: Query) -> Floats:
    """A node's answer does not depend on the edges that leave it, so those must not dilute the others."""
    ends = query.edges[1] if query.batch is None else query.edges.ravel()
    shares = (1 / np.bincount(ends)[ends]).astype(np.float32)
    edges = np.resize(np.arange(len(table)), len(ends))
    return np.asarray(coo_array((shares, (ends, edges)), (query.node_count, len(table))) @ table)
