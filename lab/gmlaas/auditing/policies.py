"""A policy: the server settings that decide what a key gets. It can be written as a TOML file."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit

from gmlaas_server.defenses import Defense, build_defense
from gmlaas_server.settings import Rate, Settings, exact_settings
from gmlaas_shared.card import Task

Defenses = dict[str, dict[str, Any]]  # the settings of each, by name

GIVEN = "given policy"
# Only these and the defenses are taken from the owner's settings. The rest name a deployment's own
# addresses, files and secrets, which an audit must neither touch nor repeat.
ALWAYS = ("output", "node_ids", "rate", "budget")
IF_SET = ("burst", "max_body_bytes", "max_nodes", "max_edges")
WITHHELD = ("output", "node_ids", "budget")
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
    def defenses(self) -> Defenses:
        return exact_settings(**self.settings).active_defenses()

    @property
    def built_defenses(self) -> list[Defense]:
        return [build_defense(name, settings) for name, settings in self.defenses.items()]

    @property
    def limit(self) -> Rate | None:
        return exact_settings(**self.settings).limit

    @property
    def budget(self) -> int | None:
        return exact_settings(**self.settings).budget

    @property
    def lies(self) -> bool:
        """Whether its protection rests on false answers."""
        return any(defense.lies for defense in self.built_defenses)

    @property
    def shown(self) -> dict[str, Any]:
        """For the report, which gets forwarded. The settings of the owner's own defense may be secret."""
        return self.settings | _defended({n: {} if ":" in n else s for n, s in self.defenses.items()})

    def changed(self, change: str, **settings: Any) -> "Policy":
        return Policy(self.settings | settings, (*self.changes, change))

    def with_defenses(self, change: str, defenses: Defenses) -> "Policy":
        """With these in place of its own."""
        return self.changed(change, **_defended(defenses))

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


def withholding(given: Policy, task: Task) -> Iterator[Policy]:
    """The given policy without its probabilities, its ids or both, as an attacker may choose to use it."""
    outputs = [given]
    if given.settings["output"] == "probs":
        outputs.append(given.changed("labels only", output="labels"))
        yield outputs[-1]
    if task != "graph" and given.settings["node_ids"]:
        yield from (policy.changed("node ids off", node_ids=False) for policy in outputs)


def _defended(defenses: Defenses) -> dict[str, Any]:
    return {"defense": list(defenses), "defenses": {name: own for name, own in defenses.items() if own}}
