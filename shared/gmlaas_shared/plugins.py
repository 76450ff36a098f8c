"""Attacks and defenses by name: a registry entry, or a user's own `package.module:Class`."""

import pkgutil
import sys
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from gmlaas_shared.booleans import without_booleans
from gmlaas_shared.errors import BadSetting, one_line


def build[Plugin: BaseModel](
    base: type[Plugin], registry: Mapping[str, str], name: str, settings: Mapping[str, Any]
) -> Plugin:
    kind, target = base.__name__.lower(), registry.get(name, name)
    if ":" not in target:
        raise BadSetting(
            f"unknown {kind} {name!r}; choose from {', '.join(registry)}, or package.module:Class"
        )
    if name not in registry and "" not in sys.path:
        sys.path.append("")  # the working folder, last, so that it can hide no installed module
    try:
        found = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise BadSetting(f"cannot load the {kind} {name}: {error}") from None
    if not (isinstance(found, type) and issubclass(found, base)):
        raise BadSetting(f"{name} is not a subclass of {base.__module__}.{base.__name__}")
    try:
        return without_booleans(found.model_validate(settings), settings)
    except ValidationError as error:
        known = ", ".join(found.model_fields) or "none"
        raise BadSetting(f"bad setting for {name}: {one_line(error)} (its settings: {known})") from None
