"""What a defense is."""

import hmac
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from gmlaas_shared.query import Floats, Query


@dataclass(frozen=True, slots=True)
class Context:
    start: int  # queries that the key had made before this request
    secret: bytes  # one per model, the same on every replica

    def draws(self, query: Query) -> NDArray[np.float64]:
        """Four uniform numbers in [0, 1) per row, fixed by the secret and the row's item.

        An item is a node's features or id, an unordered pair of those, or a graph's features.
        Edges, order and the caller play no part, so asking again gains nothing.
        """
        if query.x is None:
            ids = query.nodes if query.pairs is None else np.sort(query.pairs, axis=0).T
            assert ids is not None
            items = [item.tobytes() for item in ids]
        else:
            items = [row.tobytes() for row in query.x + np.float32(0)]  # adding 0 turns -0.0 into 0.0
            if query.pairs is not None:
                items = [b"".join(sorted([items[u], items[v]])) for u, v in query.pairs.T]
            elif query.batch is not None:
                graphs = np.split(np.arange(len(items)), np.flatnonzero(np.diff(query.batch)) + 1)
                items = [b"".join(sorted(items[node] for node in graph)) for graph in graphs]
        digests = b"".join(hmac.digest(self.secret, item, "sha256") for item in items)
        words = np.frombuffer(digests, "<u8").reshape(-1, 4)
        return np.asarray((words >> 11) / 2**53, np.float64)


class Defense(BaseModel, frozen=True, extra="forbid"):
    """A filter on answers, with its settings as fields.

    The result must depend on the arguments alone: that is what gives a retry the same answer.
    """

    def filter(self, query: Query, logits: Floats, context: Context) -> Floats:
        """The logits to serve, of shape [rows, classes]. `logits` may be changed in place."""
        raise NotImplementedError
