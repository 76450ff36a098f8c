"""Sending the honest clients' requests. They are made once, and kept in a file for every policy."""

import pickle
from pathlib import Path
from typing import NamedTuple

from gmlaas.auditing.customers.losses import customer_of, summary_of
from gmlaas.auditing.customers.simulated import TEST_ITEMS, Customers, at_length, simulated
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

    They are left out once a candidate that does not lie has done more harm than the given policy `today`.
    """
    customers, data = _read(file), stored_dataset(deployment.victim)
    names = [data.class_name(number) for number in range(data.classes)]

    def sessions(host: Host, asking: Customers) -> dict[str, Session]:
        with host.clients(len(asking)) as keys:
            return {name: ask(key, asking[name]) for name, key in zip(asking, keys, strict=True)}

    def counted(done: dict[str, Session]) -> dict[str, Customer]:
        return {
            name: customer_of(name, session, names, mixed=name == OWN, near_ties=name == OWN and not lies)
            for name, session in done.items()
            if options.ids_in_use or name != TEST_ITEMS["ids"]
        }

    real = sessions(
        server, {name: customers.pop(name) for name in (*TEST_ITEMS.values(), OWN) if name in customers}
    )
    benign = {way: summary_of(real[name]) for way, name in TEST_ITEMS.items() if name in real}
    results, local = counted(real), LocalService(deployment)
    if today and not lies and harm_to([*results.values()], today, options.max_loss):
        return Served(benign, [*results.values()])
    results |= counted(sessions(local, customers))
    # Which near ties a short client meets is luck, so such a loss is measured again on more requests.
    unlucky = [n for n in customers if results[n].changed and results[n].loss > options.max_loss]
    if unlucky and not lies:
        longer = at_length(HonestClient(deployment.victim), options.requests, options.seed, unlucky)
        results |= counted(sessions(local, longer))
    return Served(benign, [*results.values()])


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
