"""What the fitted parts of `guard` and `decoy` share."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import torch
from numpy.typing import NDArray

from gmlaas_server.defenses.base import State
from gmlaas_shared.query import Ints

Array = NDArray[Any]


@dataclass(frozen=True)
class Part:
    """Named arrays, and parts of its own, learned offline."""

    def state(self, prefix: str) -> State:
        state: State = {}
        for name, value in vars(self).items():
            key = f"{prefix}.{name}"
            state |= value.state(key) if isinstance(value, Part) else {key: torch.tensor(value)}
        return state

    @classmethod
    def load(cls, state: State, prefix: str) -> Self:
        kinds: dict[str, Any] = {f"{prefix}.{field.name}": field.type for field in fields(cls)}
        return cls(
            *(state[k].cpu().numpy() if kind is Array else kind.load(state, k) for k, kind in kinds.items())
        )


class Reading(NamedTuple):
    """What a scorer makes of the items of a query: its nodes, or for a graph model its graphs."""

    measures: Array  # [items, measures]
    tokens: Ints  # of all the items, in order: the coarse facts that most near copies of an item share
    lengths: Ints  # [items], how many tokens each has
