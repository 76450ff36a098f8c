"""The name under which the store keeps a model's state: its scope.

A scope is the model's identity. Format 1 of the store used the folder's name instead, and derived the secret
from it, so that state cannot move. In an upgraded store, a model therefore takes over an old name as its
scope once, and keeps it from then on.
"""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import orjson

META = "gmlaas:meta"
# Fields of META that only an upgraded store has.
OLD_MODELS = "format-1-models"  # `term_mark` of the last format 1 server's models, all that it recorded
TAKEN_OVER = "model:"  # before an identity; holds that model's `Names`

# Each name that a model took over, and whether it is certain to be the model that was served under it.
Names = dict[str, bool]


class Served(NamedTuple):
    name: str
    identity: str
    checksums: Mapping[str, str]  # of its files


class Scope(NamedTuple):
    name: str  # of the model's evidence, records and secret
    receipts: str  # what its receipts are bound to, so that no other model answers a retry for free


async def upgrade(redis: Any) -> None:
    """From format 1. Nothing moves, so servers of that format that still run share the same state."""
    await redis.hsetnx(META, OLD_MODELS, await _last_mark(redis))


async def find_scopes(redis: Any, models: Sequence[Served], *, keep: bool) -> dict[str, Scope]:
    """Each model's scope, by name. Without `keep`, nothing is written."""
    meta = await redis.hgetall(META)
    if meta.get("format") != "1" and OLD_MODELS not in meta:
        return {model.name: Scope(model.identity, model.identity) for model in models}
    known: dict[str, Names] = {
        field.removeprefix(TAKEN_OVER): orjson.loads(value)
        for field, value in meta.items()
        if field.startswith(TAKEN_OVER)
    }
    if any(model.identity not in known for model in models):
        mark = meta[OLD_MODELS] if OLD_MODELS in meta else await _last_mark(redis)
        for identity, names in _take_over(models, known, mark, await _names_in_use(redis)).items():
            known[identity] = names
            if keep:  # of replicas that start together, the first decides
                await redis.hsetnx(META, TAKEN_OVER + identity, orjson.dumps(names))
                known[identity] = orjson.loads(await redis.hget(META, TAKEN_OVER + identity))
    return {model.name: _scope(model, known[model.identity]) for model in models}


def _scope(model: Served, names: Names) -> Scope:
    if not names:
        return Scope(model.identity, model.identity)
    name = model.name if model.name in names else min(names)
    return Scope(name, name if names[name] else model.identity)


def _take_over(
    models: Sequence[Served], known: Mapping[str, Names], mark: str, old_names: set[str]
) -> dict[str, Names]:
    """The old names of each model that the store meets for the first time."""
    new = [model for model in models if model.identity not in known]
    proven = [_proven_name(model, models, mark, old_names) for model in new]
    taken = {name for names in known.values() for name in names}.union(filter(None, proven))
    found: dict[str, Names] = {}
    for model, old_name in zip(new, proven, strict=True):
        names = found.setdefault(model.identity, {})
        if old_name:
            names[old_name] = True
        elif model.name not in taken:
            # It may have been swapped since, so it gets the flags and marks, but no answers for free.
            names[model.name] = False
    return found


def _proven_name(model: Served, models: Sequence[Served], mark: str, old_names: set[str]) -> str | None:
    """The name under which the last format 1 server had these very files, alone or beside the others."""
    others = {other.name: other.checksums for other in models if other is not model}
    for name in [model.name, *sorted(old_names)]:
        own = {name: model.checksums}
        if mark in (term_mark(own), term_mark(others | own)):
            return name
    return None


def term_mark(value: Any) -> str:
    """As `gmlaas:terms` holds a server's models or a setting: too short to confirm a guess at a secret."""
    return hashlib.sha256(orjson.dumps(value, default=str, option=orjson.OPT_SORT_KEYS)).hexdigest()[:4]


async def _last_mark(redis: Any) -> str:
    return str(orjson.loads(await redis.get("gmlaas:terms") or "{}").get("models", ""))


async def _names_in_use(redis: Any) -> set[str]:
    names: set[str] = set()
    async for key in redis.scan_iter("gmlaas:key:*:*", count=1000):
        match key.split(":")[3:]:
            case ["standing"]:
                names.update(await redis.hkeys(key))
            case ["records", name, *_]:
                names.add(name)
    return names
