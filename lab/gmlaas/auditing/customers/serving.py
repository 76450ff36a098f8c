"""Sending the honest clients' requests. They are made once, and kept in a file for every policy."""

import pickle
from pathlib import Path
from typing import NamedTuple

from gmlaas.auditing.customers.losses import customer_of, summary_of
from gmlaas.auditing.customers.simulated import TEST_ITEMS, Customers, simulated
from gmlaas.auditing.customers.traffic import OWN
from gmlaas.auditing.judging.conclusions import harm_to
from gmlaas.auditing.policies import Defenses
from gmlaas.auditing.report import AuditOptions, Clients, Customer, HonestResult
from gmlaas.trials.honest import HonestClient, Session, ask
from gmlaas.trials.hosting import Deployment, Host, LocalService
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


def serve(
    server: Host,
    deployment: Deployment,
    file: Path,
    options: AuditOptions,
    lies: bool,
    today: list[Customer] | None,
) -> Served:
    """Each client has a key of its own. The made-up ones reach the same service without a socket, for speed.

    They are left out where an honest candidate has already done more harm than the given policy does `today`.
    """
    customers, data = _read(file), stored_dataset(deployment.victim)
    names = [data.class_name(number) for number in range(data.classes)]

    def sessions(host: Host, wanted: list[str]) -> dict[str, Session]:
        with host.clients(len(wanted)) as keys:
            return {name: ask(key, customers[name]) for name, key in zip(wanted, keys, strict=True)}

    def counted(done: dict[str, Session]) -> list[Customer]:
        kept = [name for name in done if options.ids_in_use or name != TEST_ITEMS["ids"]]
        return [customer_of(name, done[name], names, mixed=name == OWN, lies=lies) for name in kept]

    real = sessions(server, [name for name in customers if name in (*TEST_ITEMS.values(), OWN)])
    benign = {way: summary_of(real[name]) for way, name in TEST_ITEMS.items() if name in real}
    results = counted(real)
    if today is None or lies or not harm_to(results, today, options.max_loss):
        results += counted(
            sessions(LocalService(deployment), [name for name in customers if name not in real])
        )
    return Served(benign, results)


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
