"""What the store keeps per key for one model's defenses."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from gmlaas_server.evidence import Shelf, Watch
from gmlaas_shared.suspicion import Suspicion


@dataclass(frozen=True)
class Ledger:
    model: str  # its name, for the operator
    scope: str  # its name in the store
    watch: Watch | None = None
    shelves: Mapping[str, Shelf] = field(default_factory=dict)  # by defense

    @cached_property
    def header(self) -> bytes:
        return self.watch.header(self.scope) if self.watch else b""

    def shelving(self, records: Mapping[str, Sequence[bytes]]) -> bytes:
        """A line per shelf: its name, its limit, and this request's records."""
        return b"\n".join(
            b" ".join([f"{self.scope}:{name} {shelf.limit}".encode(), *map(base64.b64encode, records[name])])
            for name, shelf in self.shelves.items()
        )

    def suspicion(self, key_id: str, standing: str) -> Suspicion:
        assert self.watch is not None
        return self.watch.suspicion(key_id, self.model, standing)
