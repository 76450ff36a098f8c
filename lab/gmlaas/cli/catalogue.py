"""`gmlaas attack --list` and `gmlaas defend --list`, from what each method declares."""

import pkgutil
import textwrap
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Literal, get_args, get_origin

import orjson
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from gmlaas_shared.errors import BadSetting

if TYPE_CHECKING:
    from gmlaas_attacker.attacks import Attack
    from gmlaas_server.defenses import Defense

WIDTH = 100


def show_attacks(name: str | None) -> None:
    from gmlaas_attacker.attacks import ATTACKS, build_attack

    _show(name, ATTACKS, build_attack, _attack_traits, "--method")


def show_defenses(name: str | None) -> None:
    from gmlaas_server.defenses import DEFENSES, build_defense

    _show(name, DEFENSES, build_defense, _defense_traits, "--defense")


def _attack_traits(attack: "Attack") -> list[str]:
    tasks, kinds = ", ".join(attack.tasks), ", ".join(attack.kinds)
    return [f"knowledge: {attack.knowledge}", f"tasks: {tasks}", f"outputs: {kinds}"]


def _defense_traits(defense: "Defense") -> list[str]:
    traits = {
        f"needs: {defense.needs}": True,
        f"outputs: {', '.join(defense.kinds)}": True,
        "fitted first": defense.needs_fit,
        "gives false answers": defense.lies,
        "judges keys": defense.judges_keys,
        "randomised": defense.randomised,
        "checks the range": defense.checks_range,
        "audit candidate": defense.as_candidate(1) is not None,
    }
    return [trait for trait, holds in traits.items() if holds]


def _show[Method: ("Attack", "Defense")](
    name: str | None,
    built_in: Iterable[str],
    build: Callable[[str, dict[str, object]], Method],
    traits: Callable[[Method], list[str]],
    flag: str,
) -> None:
    for each in [name] if name else built_in:
        method = _with_defaults(each, build)
        _entry(f"{each} ({'; '.join(traits(method))})", method.summary)
    if not name:
        print(f"\nFor the settings of one, or of your own package.module:Class, add {flag} NAME.")
        return
    fields = type(method).model_fields
    print("\nSettings, for --set KEY=VALUE:" if fields else "\nIt has no settings.")
    for setting, field in fields.items():
        _entry(f"{setting} {' '.join(_values(field))}", field.description or "")


def _with_defaults[Method: ("Attack", "Defense")](
    name: str, build: Callable[[str, dict[str, object]], Method]
) -> Method:
    try:
        return build(name, {})
    except BadSetting as error:
        if not isinstance(error.__context__, ValidationError):
            raise
    # A plug-in that loads, but has a setting with no default.
    method: Method = pkgutil.resolve_name(name).model_construct()
    return method


def _values(field: FieldInfo) -> Iterator[str]:
    if field.is_required():
        yield "(required)"
    else:
        default = field.get_default(call_default_factory=True, validated_data={})
        yield f"= {default if isinstance(default, str) else orjson.dumps(default, default=str).decode()}"
    if get_origin(field.annotation) is Literal:
        yield f"(one of {', '.join(map(str, get_args(field.annotation)))})"


def _entry(heading: str, text: str) -> None:
    print(heading)
    if text:
        print(textwrap.fill(text, WIDTH, initial_indent="    ", subsequent_indent="    "))
