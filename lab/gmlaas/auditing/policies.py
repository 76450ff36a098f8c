"""A policy: the server settings that decide what a key gets. It can be written as a TOML file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit

from gmlaas.auditing.report import VictimInfo
from gmlaas.trials.hosting import Deployment
from gmlaas_server.defenses import Defense, build_defense
from gmlaas_server.limits import Rate
from gmlaas_server.settings import Settings, exact_settings
from gmlaas_shared.outputs import output_kind

Defenses = dict[str, dict[str, Any]]  # the settings of each, by name

GIVEN = "given policy"
# Only these and the defenses are taken from the owner's settings. The rest name a deployment's own
# addresses, files and secrets, which an audit must neither touch nor repeat.
ALWAYS = ("output", "node_ids", "rate", "budget")
IF_SET = ("burst", "monthly", "total_rate", "work_rate", "max_body_bytes", "max_nodes", "max_edges")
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
    def alters(self) -> bool:
        """Whether any answer that it gives may differ from the model's own."""
        return any(defense.overrides("filter", "publish", "replacement") for defense in self.built_defenses)

    def gives_probs(self, victim: VictimInfo) -> bool:
        return "probs" in output_kind(victim).output_names(self.settings["output"])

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

    def retuned(self, defenses: Defenses) -> "Policy":
        """With other settings for its defenses, under the same name."""
        return Policy(self.settings | _defended(defenses), self.changes)

    def deployment(self, model: Path, seed: int, device: str) -> Deployment:
        return Deployment(model, self.settings, seed, waits=False, device=device)

    def toml(self) -> str:
        return tomlkit.dumps({name: value for name, value in self.settings.items() if value != {}})

    def write(self, folder: Path, model: Path) -> Path:
        file = folder / "policy.toml"
        file.write_text(HEADER + tomlkit.dumps({"model": [str(model)]}) + self.toml(), "utf-8")
        return file


def _defended(defenses: Defenses) -> dict[str, Any]:
    return {"defense": list(defenses), "defenses": {name: own for name, own in defenses.items() if own}}
