"""Reading each key's kept items from a server's store, which may be in use."""

import asyncio
import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from gmlaas_server.defenses.dawn import released_item
from gmlaas_server.inference.identity import model_identity
from gmlaas_server.metering.items import Item
from gmlaas_server.metering.store import Store
from gmlaas_server.settings import exact_settings, load_settings
from gmlaas_server.stores.file import StoreFile
from gmlaas_server.stores.folder import store_paths
from gmlaas_server.stores.scopes import Served
from gmlaas_shared.datasets import Dataset, stored_dataset
from gmlaas_shared.errors import BadFolder
from gmlaas_shared.query import Query


class KeyItems(NamedTuple):
    id: str
    name: str
    items: dict[str, list[Item]]  # by defense


def stored_items(
    victim: Path, *, redis: str | None = None, state_dir: Path | str | None = None
) -> list[KeyItems]:
    """From the server's `redis` or, if it had none, from its `state_dir`."""

    async def read(store: Store) -> list[KeyItems]:
        try:
            return await kept_items(store, victim)
        finally:
            await store.close()

    found = {key.id: key for store in _stores(redis, state_dir) for key in asyncio.run(read(store))}
    return list(found.values())


async def kept_items(store: Store, victim: Path) -> list[KeyItems]:
    """Of each key that has any on the model in the folder `victim`."""
    scope, found = await store.scope(_served(victim)), []
    for key in await store.reports():
        items = await store.kept.read(key.id, scope)
        if released := _released(await store.records(key.id, scope, "dawn"), victim):
            items["dawn"] = _distinct([*released, *items.get("dawn", [])])
        if items:
            found.append(KeyItems(key.id, key.name, items))
    return found


def _served(victim: Path) -> Served:
    name = Path(os.path.abspath(victim)).name  # noqa: PTH100 (a link is served under its own name)
    return Served(name, *model_identity(victim))


def _released(records: Sequence[bytes], victim: Path) -> list[Item]:
    """What version 0.1.0 stored. A store from format 1 may hold the items of several models of one name."""
    if not records:
        return []
    data = stored_dataset(victim)
    return [item for item in map(released_item, records) if _fits(item.query, data)]


def _fits(query: Query, data: Dataset) -> bool:
    task = "graph" if query.batch is not None else "link" if query.pairs is not None else "node"
    if task != data.task:
        return False
    if query.x is not None:
        return bool(query.x.shape[1] == data.x.shape[1])
    return all(ids.max() < len(data.x) for ids in query.arrays().values())


def _distinct(items: Sequence[Item]) -> list[Item]:
    """Version 0.1.0 stored an item with each neighbourhood that it came with. Its one coin counts once."""
    firsts: dict[bytes, Item] = {}
    for item in items:
        firsts.setdefault(item.note, item)
    return list(firsts.values())


def _stores(redis: str | None, state_dir: Path | str | None) -> Iterator[Store]:
    if redis:
        yield Store(exact_settings(redis=redis))
        return
    folder = load_settings(state_dir=state_dir).state_dir
    if not (paths := store_paths(folder)):
        raise BadFolder(f"{folder} holds no store: give the server's --state-dir, or its --redis")
    for path in paths:
        store = Store(exact_settings())
        with closing(StoreFile(path, read_only=True)) as file:
            store.embedded.load(file)
        yield store
