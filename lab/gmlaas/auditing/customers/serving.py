"""Sending the honest clients' requests. They are made once, and kept in a file for every policy."""

import pickle
from pathlib import Path
from typing import NamedTuple

from gmlaas.auditing.customers.losses import customer_of, summary_of
from gmlaas.auditing.customers.simulated import TEST_ITEMS, Customers, simulated
from gmlaas.auditing.customers.traffic import OWN
from gmlaas.auditing.policies import Defenses
from gmlaas.auditing.report import AuditOptions, Clients, Customer, HonestResult
from gmlaas.trials.honest import HonestClient, ask
from gmlaas.trials.hosting import Host
from gmlaas_server.defense_parts.storage import open_defense
from gmlaas_server.inference.predictor import load_predictor
from gmlaas_shared.datasets import stored_dataset
from gmlaas_shared.errors import BadData, Invalid
from gmlaas_shared.query import Query


class Served(NamedTuple):
    benign: dict[Clients, HonestResult]
    customers: list[Customer]


def prepare(file: Path, model: Path, traffic: list[Query], options: AuditOptions) -> None:
    client = HonestClient(model)
    customers = simulated(client, options.requests, options.seed)
    if traffic:
        try:
            customers[OWN] = [client.request(query) for query in traffic]
        except Invalid as error:
            raise BadData(f"the traffic has a request that fails under any policy: {error}") from None
    file.write_bytes(pickle.dumps(customers))


def serve(host: Host, file: Path, model: Path, options: AuditOptions, lies: bool) -> Served:
    """Each client has a key of its own."""
    customers, data = _read(file), stored_dataset(model)
    with host.clients(len(customers)) as keys:
        sessions = {name: ask(key, customers[name]) for name, key in zip(customers, keys, strict=True)}
    benign = {way: summary_of(sessions[name]) for way, name in TEST_ITEMS.items() if name in sessions}
    if not options.ids_in_use:
        sessions.pop(TEST_ITEMS["ids"], None)
    names = [data.class_name(number) for number in range(data.classes)]
    counted = [
        customer_of(name, each, names, mixed=name == OWN, lies=lies) for name, each in sessions.items()
    ]
    return Served(benign, counted)


def tuned(file: Path, model: Path, defenses: Defenses) -> Defenses:
    """These defenses, each as strict as it can be while it spares every client."""
    victim, queries = load_predictor(model, "cpu"), [[r.query for r in each] for each in _read(file).values()]
    changed: Defenses = {}
    for name, settings in defenses.items():
        defense = open_defense(model, name, settings, victim)
        wanted = defense.tuned_to(queries)
        changed[name] = settings | {
            key: value for key, value in wanted.items() if value != getattr(defense, key)
        }
    return changed


def _read(file: Path) -> Customers:
    customers: Customers = pickle.loads(file.read_bytes())  # written by this audit, in its private folder
    return customers
