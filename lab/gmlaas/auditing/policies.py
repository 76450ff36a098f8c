"""The given policy, the candidates derived from it, and each as a TOML file."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit

from gmlaas.auditing.phrases import listed
from gmlaas.auditing.report import Options
from gmlaas_server.defenses import Defense, build_defense
from gmlaas_server.settings import Rate, Settings, exact_settings
from gmlaas_shared.card import Task

GIVEN = "given policy"
# Only these and the defenses are taken from the owner's settings. The rest name a deployment's own
# addresses, files and secrets, which an audit must neither touch nor repeat.
ALWAYS = ("output", "node_ids", "rate", "budget")
IF_SET = ("burst", "max_body_bytes", "max_nodes", "max_edges")
WITHHELD = ("output", "node_ids", "budget")
# These alter answers, but their protection does not rest on false ones: two only coarsen the probabilities,
# and the few false answers of the watermark are there to trace a copy.
NO_LIARS = ("round", "top-k", "dawn")
FLIP_SHARE = 0.1  # of the queries that each of the attacker's keys sends
HEADER = """\
# From `gmlaas audit`. Serve it with `gmlaas serve --config policy.toml`.
# It holds the policy alone. Add your own host, port, redis, key files and secret.
"""


@dataclass(frozen=True)
class Policy:
    settings: dict[str, Any]  # as in the TOML file
    changes: tuple[str, ...] = ()  # from the given policy

    @classmethod
    def given(cls, settings: Settings) -> "Policy":
        names = [*ALWAYS, *(name for name in IF_SET if name in settings.model_fields_set)]
        values = {name: getattr(settings, name) for name in names}
        values["budget"] = "off" if settings.budget is None else settings.budget
        values = {name: value for name, value in values.items() if value is not None}
        return cls(values | _defended(settings.active_defenses()))

    @property
    def name(self) -> str:
        return " + ".join(self.changes) or GIVEN

    @property
    def defenses(self) -> dict[str, dict[str, Any]]:
        return exact_settings(**self.settings).active_defenses()

    @property
    def limit(self) -> Rate | None:
        return exact_settings(**self.settings).limit

    @property
    def budget(self) -> int | None:
        return exact_settings(**self.settings).budget

    @property
    def lies(self) -> bool:
        """Whether its protection rests on false answers."""
        return any(_lies(name, settings) for name, settings in self.defenses.items())

    @property
    def shown(self) -> dict[str, Any]:
        """For the report, which gets forwarded. The settings of the owner's own defense may be secret."""
        return self.settings | _defended({n: {} if ":" in n else s for n, s in self.defenses.items()})

    def changed(self, change: str, **settings: Any) -> "Policy":
        return Policy(self.settings | settings, (*self.changes, change))

    def defended(self, change: str, name: str, **settings: Any) -> "Policy":
        return self.changed(change, **_defended(self.defenses | {name: settings}))

    def bare(self) -> "Policy":
        return Policy(self.settings | _defended({}) | {"budget": "off"}, ("undefended",))

    def narrows(self, other: "Policy") -> bool:
        """Whether it only withholds some of what `other` gives: probabilities, ids or queries."""
        own, others = self.settings, other.settings
        return (
            own != others
            and own | dict.fromkeys(WITHHELD) == others | dict.fromkeys(WITHHELD)
            and own["output"] in ("labels", others["output"])
            and own["node_ids"] <= others["node_ids"]
            and (other.budget is None or (self.budget is not None and self.budget <= other.budget))
        )

    def toml(self) -> str:
        return tomlkit.dumps({name: value for name, value in self.settings.items() if value != {}})

    def write(self, folder: Path, model: Path) -> Path:
        file = folder / "policy.toml"
        file.write_text(HEADER + tomlkit.dumps({"model": [str(model)]}) + self.toml(), "utf-8")
        return file


def base_of(given: Policy, options: Options) -> Policy:
    """What the other candidates build on: labels, since no defense is stronger with probabilities."""
    if given.settings["output"] == "probs" and "labels" in options.candidates:
        return given.changed("labels only", output="labels")
    return given


def candidates_of(given: Policy, task: Task, options: Options) -> Iterator[Policy]:
    """All but those with a budget, which comes from their measured curves."""
    wanted, base = options.candidates, base_of(given, options)
    if base is not given:
        yield base
    if given.defenses and wanted:
        yield given.changed("no defenses", **_defended({}))
    ids_can_go = "node-ids" in wanted and task != "graph" and given.settings["node_ids"]

    def with_and_without_ids(policy: Policy) -> list[Policy]:
        return [policy, policy.changed("node ids off", node_ids=False)] if ids_can_go else [policy]

    if "guard" in wanted and (guarded := _guarded(base)):
        yield from with_and_without_ids(guarded)
    if ids_can_go:
        yield base.changed("node ids off", node_ids=False)
    if "flip" in wanted and _has_room(base.defenses, "flip"):
        after = int(FLIP_SHARE * options.budget / options.keys)
        yield base.defended(f"flip after {after:,}", "flip", after=after)
    for name in ("reprogram", "decoy"):
        if name in wanted and _has_room(base.defenses, name):
            yield from with_and_without_ids(base.defended(name, name))


def _guarded(base: Policy) -> Policy | None:
    """`base` without the defenses that lie, and with guard if it has room. None if that changes nothing."""
    liars = [name for name, settings in base.defenses.items() if _lies(name, settings)]
    kept = {name: settings for name, settings in base.defenses.items() if name not in liars}
    if _has_room(kept, "guard"):
        change = f"guard in place of {listed(liars)}" if liars else "guard"
        return base.changed(change, **_defended(kept | {"guard": {}}))
    return base.changed(f"without {listed(liars, 'or')}", **_defended(kept)) if liars else None


def _has_room(defenses: dict[str, dict[str, Any]], name: str) -> bool:
    """A model has each defense once, and only one that flags keys."""
    flagging = any(_flags_keys(*each) for each in defenses.items())
    return name not in defenses and not (flagging and _flags_keys(name, {}))


def withholding(given: Policy, task: Task) -> Iterator[Policy]:
    """The given policy without its probabilities, its ids or both, as an attacker may choose to use it."""
    outputs = [given]
    if given.settings["output"] == "probs":
        outputs.append(given.changed("labels only", output="labels"))
        yield outputs[-1]
    if task != "graph" and given.settings["node_ids"]:
        yield from (policy.changed("node ids off", node_ids=False) for policy in outputs)


def _flags_keys(name: str, settings: dict[str, Any]) -> bool:
    return type(build_defense(name, settings)).watch is not Defense.watch


def _lies(name: str, settings: dict[str, Any]) -> bool:
    return name not in NO_LIARS and build_defense(name, settings).overrides("filter", "replacement")


def _defended(defenses: dict[str, dict[str, Any]]) -> dict[str, Any]:
    return {"defense": list(defenses), "defenses": {name: own for name, own in defenses.items() if own}}
