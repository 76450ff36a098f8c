"""The server behind a model folder from `gmlaas import URL`, and the requests that ask it a query."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, PositiveInt

from gmlaas_shared.errors import BadSetting, TooLarge
from gmlaas_shared.protocol.headers import find_headers
from gmlaas_shared.protocol.interface import Interface
from gmlaas_shared.protocol.outputs import Reading
from gmlaas_shared.query import Ints, Query

VARIABLES = "GMLAAS_UPSTREAM_"
GRAPH_NODES = 20_000  # in a request of whole graphs, where the owner names no limit


class Part(NamedTuple):
    """One request, which never has `targets`."""

    query: Query
    wanted: Ints | slice  # the rows of its answer that were asked about


class Upstream(BaseModel, frozen=True):
    """It holds no credentials, only their names."""

    url: str
    interface: Interface
    reading: Reading
    max_nodes: PositiveInt | None = None  # in one request
    host: str | None = None  # for the Host header
    credentials: tuple[str, ...] = ()  # the names of the other headers that it needs
    variable: str  # of the environment, which holds them: the part of its name after `VARIABLES`

    @property
    def model(self) -> str:
        return self.interface.model

    @property
    def gives_scores(self) -> bool:
        return self.reading.returns != "labels"

    @property
    def headers_variable(self) -> str:
        return VARIABLES + self.variable

    def headers(self) -> dict[str, str]:
        found = find_headers(variable := self.headers_variable)
        if missing := [name for name in self.credentials if name not in found]:
            raise BadSetting(
                f"{self.url} needs the header {missing[0]}: "
                f"set {variable}='{missing[0]}: VALUE', or name a file of such lines in {variable}_FILE"
            )
        return ({"host": self.host} if self.host else {}) | found


def variable_of(folder_name: str) -> str:
    """Each folder has its own, so that one upstream never gets the credentials of another."""
    return re.sub("[^A-Z0-9]", "_", folder_name.upper()) + "_HEADERS"


def parts_of(query: Query, interface: Interface, max_nodes: int | None, hops: int) -> Iterator[Part]:
    """Requests whose wanted rows, one after another, are the rows of `query`."""
    if query.batch is not None:
        fits = "batch" in interface.inputs and query.node_count <= (max_nodes or GRAPH_NODES)
        if fits or query.rows == 1:
            yield Part(query, slice(None))
            return
        for rows in np.array_split(np.arange(query.rows), 2):
            yield from parts_of(query.take(rows), interface, max_nodes, hops)
    elif max_nodes and query.node_count > max_nodes:
        # One hop more, for the degrees of the outer nodes.
        yield from map(_whole, _neighbourhoods(query, max_nodes, hops + 1))
    else:
        yield _whole(query)


def _whole(query: Query) -> Part:
    if query.targets is None:
        return Part(query, slice(None))
    return Part(replace(query, targets=None), query.targets)


def _neighbourhoods(query: Query, max_nodes: int, hops: int) -> Iterator[Query]:
    """Runs of rows, each with all the nodes that its answers depend on."""
    if query.pairs is None and query.targets is None:
        query = replace(query, targets=np.arange(query.node_count))
    first, nodes = 0, np.empty(0, np.int64)
    for row in range(query.rows):
        if len(own := query.nodes_around(row, hops)) > max_nodes:
            raise TooLarge(f"one answer depends on {len(own):,} nodes, but --max-nodes is {max_nodes:,}")
        if len(more := np.union1d(nodes, own)) > max_nodes:
            yield query.take(np.arange(first, row)).subgraph(nodes)
            first, more = row, np.sort(own)
        nodes = more
    yield query.take(np.arange(first, query.rows)).subgraph(nodes)
