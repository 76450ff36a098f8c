"""What a defense is."""

import hmac
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from torch import Tensor

from gmlaas_server.evidence import Evidence, Outliers, Shelf, Watch
from gmlaas_server.inference.predictor import Predictor
from gmlaas_shared.graphs.tensors import Graph
from gmlaas_shared.protocol.suspicion import Assessment
from gmlaas_shared.query import Floats, Query

State = dict[str, Tensor]


@dataclass(frozen=True, slots=True)
class Context:
    start: int  # queries that the key had made before this request
    secret: bytes  # one per model, the same on every replica
    key_id: str = ""  # as `gmlaas keys list` shows it
    flagged: bool = False  # on this model, by the evidence up to and including this request
    outliers: Outliers = None  # from this request's Evidence
    records: Sequence[bytes] = ()  # the defense's own, if recalled: oldest first, this request's included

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
            x = query.x if query.targets is None else query.x[query.targets]
            items = [row.tobytes() for row in x + np.float32(0)]  # adding 0 turns -0.0 into 0.0
            if query.pairs is not None:
                items = [b"".join(sorted([items[u], items[v]])) for u, v in query.pairs.T]
            elif query.batch is not None:
                graphs = np.split(np.arange(len(items)), np.flatnonzero(np.diff(query.batch)) + 1)
                items = [b"".join(sorted(items[node] for node in graph)) for graph in graphs]
        digests = b"".join(hmac.digest(self.secret, item, "sha256") for item in items)
        words = np.frombuffer(digests, "<u8").reshape(-1, 4)
        return np.asarray((words >> 11) / 2**53, np.float64)


class Defense(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """A defense of one model, with its settings as fields. It overrides only the steps that it needs.

    What it serves must depend on the arguments alone: that is what gives a retry the same answer.
    """

    summary: ClassVar[str] = ""  # what it does, in words that follow its name
    # What it reads of the victim: only its answers, its data too, or its weights too.
    needs: ClassVar[Literal["answers", "data", "weights"]] = "weights"
    needs_scores: ClassVar[bool] = False  # it reads more of an answer than the label
    kinds: ClassVar[tuple[str, ...]] = ("classes",)  # of output
    plain_inputs_only: ClassVar[bool] = False  # it cannot take edge fields or coded columns
    # An audit chooses its attacks by these. The defaults make a defense face them all.
    judges_keys: ClassVar[bool] = True  # it treats a key by what that key has sent
    randomised: ClassVar[bool] = True  # asking again in another form may get another answer
    checks_range: ClassVar[bool] = False  # it refuses features outside the card's range
    traces: ClassVar[bool] = False  # it is a `Tracer`: `gmlaas verify` can trace a surrogate to its key
    # The settings that `fit` does not read, so that a server may change them.
    adjustable: ClassVar[frozenset[str]] = frozenset()
    # Whether its `filter` runs after the others', which would otherwise undo it.
    filters_last: ClassVar[bool] = False

    @property
    def needs_fit(self) -> bool:
        return self.overrides("fit")

    @property
    def lies(self) -> bool:
        """Whether its protection rests on false answers."""
        return self.overrides("filter", "replacement")

    @classmethod
    def as_candidate(cls, queries_per_key: int) -> dict[str, Any] | None:
        """Its settings when an audit tries it against keys that each send so much. None if no audit does."""
        return None

    def overrides(self, *steps: str) -> bool:
        """Whether it has its own version of any of these methods."""
        return any(getattr(type(self), step) is not getattr(Defense, step) for step in steps)

    def fit(self, victim: Predictor, pool: Graph | None) -> State:
        """Learn offline, leaving `victim` as it is. `pool` holds graphs from another distribution."""
        raise NotImplementedError

    def attach(self, victim: Predictor, state: State) -> None:
        """Get ready to serve, keeping what is needed in private attributes. `state` is what `fit` gave."""

    def tuned_to(self, customers: Iterable[Sequence[Query]]) -> dict[str, Any]:
        """The adjustable settings to change so that it spares honest clients with these requests."""
        return {}

    def describe_fit(self, state: State) -> str:
        """What the owner should know of a fit, if anything."""
        return ""

    def replacement(self) -> Predictor | None:
        """What to serve in place of the victim."""
        return None

    def check(self, query: Query) -> None:
        """Raise a Refusal to turn the request away at no cost."""

    def watch(self) -> Watch | None:
        """How to judge `evidence`, for a defense that gives any. A model has at most one such."""
        return None

    def evidence(self, queries: Sequence[Query], secret: bytes) -> list[Evidence]:
        """For each query, e-values against its sender, which the metering script adds up per key."""
        raise NotImplementedError

    def shelf(self) -> Shelf | None:
        """How to keep `records`, for a defense that gives any."""
        return None

    def records(self, query: Query, context: Context) -> list[bytes]:
        """What to keep for the key if the request is charged. Equal records are kept once.

        This comes before the charge, so `context` has only the secret and the key's id.
        """
        raise NotImplementedError

    def assess(self, records: Sequence[bytes]) -> Assessment:
        """How near a key with these records is to being caught, for a defense whose `filter` acts on them."""
        raise NotImplementedError

    def filter(self, query: Query, logits: Floats, context: Context) -> Floats:
        """The logits to serve, of shape [rows, outputs]. `logits` may be changed in place."""
        return logits

    def publish(self, probs: Floats) -> Floats:
        """The probabilities to serve, last of all, from which the labels follow; or a regression's values."""
        return probs


class ReplacingDefense(Defense, frozen=True):
    """Answers every key alike from a model of its own, which `attach` puts in `_served`."""

    judges_keys = False

    _served: Predictor

    def replacement(self) -> Predictor:
        return self._served
