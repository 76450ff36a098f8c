"""Noticing that servers on one Redis were set up differently.

It is only a warning, because a rolling change needs them to differ for a while.
"""

import logging
from typing import Any

import orjson

from gmlaas_server.defense_parts.storage import MANIFEST, defense_path
from gmlaas_server.service import Service
from gmlaas_server.stores.scopes import term_mark
from gmlaas_shared.models.folder import read_info


async def warn_of_differences(service: Service, admin_key: str) -> None:
    if not service.settings.redis:  # an embedded store has one server at a time
        return
    own = {name: term_mark(value) for name, value in _terms(service, admin_key).items()}
    last = await service.store.swap_terms(orjson.dumps(own).decode())
    theirs = orjson.loads(last) if last else own
    if differing := [name for name in theirs | own if own.get(name) != theirs.get(name)]:
        logging.getLogger(__name__).warning(
            "warning: the last server to start on this Redis differed in %s. "
            "While both run, what a client gets depends on which one it reaches.",
            ", ".join(differing),
        )


def _terms(service: Service, admin_key: str) -> dict[str, Any]:
    settings, defenses = service.settings, service.settings.active_defenses()
    folders = dict(sorted(zip(service.cards, settings.model, strict=True)))
    fits = (defense_path(folder, name) / MANIFEST for folder in folders.values() for name in defenses)
    return {
        "models": {name: read_info(folder).sha256 for name, folder in folders.items()},
        "defenses": [[*defenses.items()], [orjson.loads(fit.read_bytes()) for fit in fits if fit.exists()]],
        "rate": settings.limit and [*settings.limit],
        "secret": settings.secret and settings.secret.get_secret_value(),
        "admin_key": admin_key,
        **settings.model_dump(include={"budget", "output", "node_ids"}),
        **settings.model_dump(include={"monthly", "total_rate", "work_rate"}, exclude_defaults=True),
    }
