"""What an honest client sends: real items, each with the part of the graph that its answer depends on."""

from gmlaas_shared.datasets import Dataset
from gmlaas_shared.graphs.groups import Ints
from gmlaas_shared.query import Query


class RealTraffic:
    """Queries about a dataset's rows. In each answer, the first row is the one asked about."""

    def __init__(self, data: Dataset, hops: int) -> None:
        self._graph, self._hops = data.graph.query(), hops

    def whole(self, row: int, limit: int | None = None) -> Query:
        """A graph, or the neighbourhood of a node or a pair, cut to the nearest `limit` nodes."""
        return self._graph.neighbourhood(row, self._hops, limit)

    def by_id(self, rows: Ints) -> Query:
        pairs = self._graph.pairs
        return Query(nodes=rows) if pairs is None else Query(pairs=pairs[:, rows])
