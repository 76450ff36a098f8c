"""What a tactic is: a method that runs another, and changes how its queries are sent."""

import json
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from gmlaas_attacker.attacks import EVERY_INPUT, EVERY_KIND, Attack, Pool, Situation, Step, build_attack
from gmlaas_attacker.oracle import Oracle
from gmlaas_attacker.tactics.relay import Relay
from gmlaas_shared.card import Card, Knowledge, Task


def _from_json(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


class Paced(Attack, frozen=True):
    rows: PositiveInt | None = Field(default=None, description="In a request. By default it grows from one.")


class Tactic(Paced, frozen=True):
    """Runs the attack `method`, with its `settings`, through a relay."""

    tasks: ClassVar[tuple[Task, ...]] = ("node", "link", "graph")
    kinds = EVERY_KIND
    inputs = EVERY_INPUT

    method: str = Field(default="mimic", description="The attack to run.")
    settings: Annotated[dict[str, Any], BeforeValidator(_from_json)] = Field(
        default={}, description="That attack's settings, as a JSON object."
    )

    @cached_property
    def inner(self) -> Attack:
        return build_attack(self.method, self.settings)

    @model_validator(mode="after")
    def _buildable(self) -> Self:
        _ = self.inner
        return self

    @property
    def knowledge(self) -> Knowledge:  # type: ignore[override]
        return self.inner.knowledge

    @property
    def real_share(self) -> float:
        return self.inner.real_share

    def suits(self, situation: Situation) -> bool:
        return super().suits(situation) and self.inner.suits(situation)

    def check(self, name: str, card: Card, pool: Pool | None) -> None:
        super().check(name, card, pool)
        self.inner.check(self.method, card, self._shared(pool))

    def relay(self, oracle: Oracle, budget: int, pool: Pool | None) -> Relay:
        raise NotImplementedError

    def run(self, oracle: Oracle, budget: int, pool: Pool | None) -> Iterator[Step]:
        relay, inner = self.relay(oracle, budget, pool), self.inner
        if isinstance(inner, Paced) and inner.rows is None:  # requests are cut here, once
            inner = inner.model_copy(update={"rows": budget})
        for step in inner.run(relay, budget, self._shared(pool)):
            relay.model = step.model
            yield step
            if relay.stopped:
                return

    def _shared(self, pool: Pool | None) -> Pool | None:
        return None if self.inner.knowledge == "data-free" else pool
