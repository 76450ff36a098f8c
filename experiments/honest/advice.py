"""Check an audit's advice: serve its policy.toml, and send honest traffic of kinds that it did not use."""

import argparse
import tomllib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from experiments.honest.segments import segments
from gmlaas.auditing.customers.losses import customer_of
from gmlaas.auditing.customers.simulated import DRIFTS
from gmlaas.auditing.report import Customer
from gmlaas.trials.drifts import changed, drifts
from gmlaas.trials.honest import HonestClient, Request, ask
from gmlaas.trials.hosting import Deployment, hosted
from gmlaas.trials.processes import ProcessPool

NEAREST = 24  # nodes of a neighbourhood
SEED = 1  # not an audit's


def unused_kinds(client: HonestClient, requests: int) -> Iterator[tuple[str, list[Request]]]:
    data, random = client.data, np.random.default_rng(SEED)
    rows = random.permutation(np.concatenate([data.test, data.val]))[:requests]
    clean = [client.about(row, NEAREST) for row in rows]
    for name, places in segments(data, rows, random) if data.kind == "classes" else []:
        yield name, [client.request(clean[place], rows[[place]]) for place in places]
    for name, drift in drifts(data, random).items():
        if name not in DRIFTS:
            drifted = (changed(query, drift, data.categories) for query in clean)
            yield name, [client.request(query, rows[[place]]) for place, query in enumerate(drifted)]


def check(policy_file: Path, requests: int) -> Iterator[Customer]:
    policy = tomllib.loads(policy_file.read_text("utf-8"))
    model = Path(policy.pop("model")[0])
    client = HonestClient(model)
    names = [client.data.class_name(number) for number in range(client.data.classes)]
    with ProcessPool() as processes, hosted(processes, Deployment(model, policy, waits=False)) as host:
        for name, own in unused_kinds(client, requests):
            with host.clients(1) as (key,):
                yield customer_of(name, ask(key, own), names)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policies", nargs="+", type=Path, metavar="POLICY.toml")
    parser.add_argument("--requests", type=int, default=300, help="of each customer")
    arguments = parser.parse_args()
    for file in arguments.policies:
        customers = sorted(check(file, arguments.requests), key=lambda customer: -customer.loss)
        print(f"{file}: the worst-served of {len(customers)} customers")
        for each in customers[:5]:
            counts = f"{each.refused} refused and {each.changed} changed of {each.items}"
            print(f"  {each.name}: {100 * each.loss:.1f} points lost, {counts}")
