"""What the store keeps per key for one model's defenses."""

import base64
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from gmlaas_server.evidence import Shelf, Watch
from gmlaas_shared.protocol.suspicion import Assessment, Suspicion


@dataclass(frozen=True)
class Tracking:
    model: str  # its name, for the operator
    scope: str  # its name in the store
    watch: Watch | None = None
    shelves: Mapping[str, Shelf] = field(default_factory=dict)  # by defense
    assessors: Mapping[str, Callable[[Sequence[bytes]], Assessment]] = field(default_factory=dict)  # likewise
    keeps_items: bool = False  # for a defense that traces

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

    def assess(self, key_id: str, defense: str, records: Sequence[bytes]) -> Suspicion:
        level, why = self.assessors[defense](records)
        return Suspicion(
            key_id=key_id,
            model=self.model,
            action="alter",
            level=min(max(level, 0), 1),
            flagged=level >= 1,
            flagged_at=None,
            items=0,
            recent_items=0,
            reasons=[],
            why=f"{defense}: {why}",
        )
