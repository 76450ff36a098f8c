"""A model on somebody else's server, behind the interface of the built-in networks.

In place of weights its folder holds the logits that the server gave for the whole dataset at import,
so that scoring a surrogate or fitting a defense sends nothing there.
"""

import logging
import threading
from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from gmlaas_shared.backbones.base import Tap
from gmlaas_shared.backbones.network import Network, Spec, fields_read, or_one_graph
from gmlaas_shared.errors import BadModel, Refusal, ServerError, Unsupported
from gmlaas_shared.graphs.tensors import query_of
from gmlaas_shared.protocol import codec
from gmlaas_shared.protocol.connection import Connection
from gmlaas_shared.protocol.interface import Interface, reply_room
from gmlaas_shared.protocol.outputs import Outputs, numeric_outputs
from gmlaas_shared.protocol.upstream import Upstream, parts_of
from gmlaas_shared.query import Floats, Query

WITNESS_ROWS = 64  # at most
ALIKE_SHARE = 0.9  # of a witness's rows; on other hardware, a label near a tie may change


class RemoteNetwork(Network):
    """Its forward pass is a request. It has no gradients and no layers to tap.

    `stored` has the dataset's `logits` and `keys`. `witness` has a small query and the `logits` that it
    got at import, or nothing if the server's answers vary.
    """

    shares_batches = False  # nothing says that the server keeps graphs apart

    def __init__(
        self, spec: Spec, upstream: Upstream, stored: Mapping[str, Tensor], witness: Mapping[str, Tensor]
    ) -> None:
        nn.Module.__init__(self)
        self.spec, self.upstream, self.units = spec, upstream, None
        self.logits, self.keys = nn.Buffer(stored["logits"]), nn.Buffer(stored["keys"])
        inputs = {name: tensor for name, tensor in witness.items() if name != "logits"}
        self.witness = query_of(**inputs) if witness else None
        self._witnessed = witness["logits"].numpy() if witness else None
        self._positions = {key: position for position, key in enumerate(stored["keys"].tolist())}
        self._one_at_a_time = threading.Lock()
        self.queries_sent = 0

    @property
    def widths(self) -> list[int]:
        return []

    @property
    def reads_out(self) -> bool:
        return self.spec.task == "node"

    def twin(self, dropout: float) -> Network:
        raise Unsupported("a model on another server cannot be trained further")

    def forward(
        self,
        x: Tensor,
        edge_index: Tensor,
        batch: Tensor | None = None,
        pairs: Tensor | None = None,
        tap: Tap | None = None,
        targets: Tensor | None = None,
        **edge_fields: Tensor,
    ) -> Tensor:
        inputs = fields_read(self.spec, edge_fields) if edge_index.numel() else {}
        if self.spec.task == "graph":
            inputs["batch"] = or_one_graph(batch, x)
        elif pairs is not None:
            inputs["pairs"] = pairs
        query = query_of(x=x.to_dense(), edge_index=edge_index, **inputs)
        logits = self._recalled(query)
        logits = (torch.from_numpy(self.ask(query)) if logits is None else logits).to(x.device)
        return logits if targets is None else logits.index_select(0, targets)

    def embed(
        self,
        x: Tensor,
        edge_index: Tensor,
        batch: Tensor | None = None,
        tap: Tap | None = None,
        **edge_fields: Tensor,
    ) -> Tensor:
        if not self.reads_out:
            raise Unsupported("a model on another server gives no embeddings")
        return self.forward(x, edge_index, None, None, None, None, **edge_fields)

    def ask(self, query: Query, *, patient: bool = True) -> Floats:
        """The server's logits now. If `patient`, it waits out an outage of a minute."""
        upstream, found = self.upstream, []
        with self._one_at_a_time:
            connection, output = self.connection, upstream.reading.output
            for part, wanted in parts_of(query, upstream.interface, upstream.max_nodes, self.spec.layers):
                room = reply_room(part.rows, self.spec.classes)
                outputs = infer(
                    connection, upstream.interface, part.completed(self.spec), room, output, patient
                )
                self.queries_sent += part.rows
                try:
                    found.append(upstream.reading.logits(outputs, part.rows, self.spec)[wanted])
                except Refusal as error:
                    raise connection.fault(f"sent a malformed answer: {error}") from None
        return np.concatenate(found)

    def is_unchanged(self, logits: Floats) -> bool:
        """Whether these, for the witness, are the logits that it got at import."""
        assert self._witnessed is not None
        return are_alike(logits, self._witnessed)

    def require_unchanged(self) -> None:
        """The stored logits need no server, so one that is down gets only a warning."""
        if self.witness is None:
            return
        try:
            logits = self.ask(self.witness, patient=False)
        except ServerError as error:
            logging.getLogger(__name__).warning(
                "warning: cannot check that the model is unchanged: %s", error
            )
            return
        if not self.is_unchanged(logits):
            raise BadModel(
                f"{self.upstream.url} no longer gives the answers that it gave at import; import it again"
            )

    @cached_property
    def connection(self) -> Connection:
        return Connection(self.upstream.url, None, headers=self.upstream.headers())

    def _recalled(self, query: Query) -> Tensor | None:
        """The stored logits, if the query is the dataset's graph or some of its graphs."""
        positions = []
        for key in keys_of(query):
            if key not in self._positions:
                return None
            positions.append(self._positions[key])
        return self.logits.clone() if query.batch is None else self.logits[positions]


def keys_of(query: Query) -> Iterator[int]:
    """A hash of each graph that is a row, or else one of the whole query."""
    graphs = [query] if query.batch is None else (query.take(np.array([row])) for row in range(query.rows))
    return (int(graph.digest()[:15], 16) for graph in graphs)


def are_alike(logits: Floats, others: Floats) -> bool:
    close = np.isclose(logits, others, rtol=0.02, atol=0.02 * np.median(np.abs(others)))
    return bool(close.all(1).mean() >= ALIKE_SHARE)


def infer(
    connection: Connection, interface: Interface, query: Query, room: int, output: str | None, patient: bool
) -> Outputs:
    """One request. Any failure is a ServerError, so that none is taken for a refusal of gmlaas's own."""
    try:
        body, headers = interface.request(query, output)
        reply, _ = connection.exchange("POST", interface.path, body, headers, patient=patient, room=room)
    except Refusal as error:
        raise ServerError(str(error)) from None
    try:
        return numeric_outputs(reply.body, reply.headers.get(codec.HEADER_LENGTH), query.rows)
    except Refusal as error:
        raise connection.fault(f"sent a malformed answer: {error}") from None
