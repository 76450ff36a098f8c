"""Which items a suspect is asked, and in which order. Nothing here looks at a coin."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

from gmlaas.verification.classes import ClassProbes, class_probes
from gmlaas.verification.stored import KeyItems
from gmlaas_server.defenses import build_defense
from gmlaas_server.defenses.tracing import Tracer
from gmlaas_server.inference.predictor import Predictor
from gmlaas_server.metering.items import Item
from gmlaas_shared.query import Query


class Probe(NamedTuple):
    key_id: str
    defense: str
    item: Item


@dataclass(frozen=True)
class Plan:
    victim: Predictor
    keys: Sequence[KeyItems]
    probes: list[Probe]  # the most telling first, with the keys taking turns
    withheld: dict[str, int]  # by key: the items that the suspect may not see
    classes: ClassProbes

    @property
    def queries(self) -> list[Query]:
        return [*self.classes.queries, *(probe.item.query for probe in self.probes)]


def make_plan(
    victim: Predictor,
    keys: Sequence[KeyItems],
    max_items: int | None = None,
    may_ask: Callable[[KeyItems, Item], bool] = lambda key, item: True,
) -> Plan:
    by_key, withheld = [], dict.fromkeys((key.id for key in keys), 0)
    for key in keys:
        # Hosted items and sent ones take turns, so that junk of one sort cannot crowd out the other.
        sorts: dict[tuple[str, bool], list[Probe]] = {}
        for defense, items in key.items.items():
            for item in sorted(items, key=tracer(defense).rank):
                if not may_ask(key, item):
                    withheld[key.id] += 1
                else:
                    sorts.setdefault((defense, item.is_hosted), []).append(Probe(key.id, defense, item))
        limit = max_items or max(tracer(defense).items_to_ask for defense in key.items)
        by_key.append(_in_turns(list(sorts.values()))[:limit])
    return Plan(victim, keys, _in_turns(by_key), withheld, class_probes(victim))


def tracer(name: str) -> Tracer:
    defense = build_defense(name, {})
    assert isinstance(defense, Tracer)
    return defense


def _in_turns(lists: Sequence[Sequence[Probe]]) -> list[Probe]:
    return [probe for turn in zip_longest(*lists) for probe in turn if probe is not None]
