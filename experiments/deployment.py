"""Fill the tables of docs/deployment.md from what `benchmarks.fleet` stored."""

from functools import cache
from typing import Any

import orjson
from pages import DOCS, RESULTS, Tables, fill

from gmlaas.experiments.tables import Row

PAGE = DOCS / "deployment.md"
KINDS = {"plain": "plain", "receipt": "receipt", "evidence": "evidence", "both": "receipt, evidence"}


@cache
def stored() -> Any:
    return orjson.loads((RESULTS / "fleet/fleet.json").read_bytes())


def method() -> list[Row]:
    found = stored()
    return [
        {
            "machine": found["machine"],
            "cores taken by other work": f"{max(0, found['other_cores']):.1f}",
            "Redis": found["redis"],
            "connections": found["connections"],
            "rounds (the median is shown)": f"{found['rounds']} of {found['seconds']} s",
            "soak": f"{found['soak_seconds']} s",
        }
    ]


def fleet() -> list[Row]:
    rows: list[Row] = []
    for persistence, ceilings in stored()["ceiling"].items():
        for kind, words in KINDS.items():
            replica = 1e6 / stored()["replicas"][persistence][f"{kind}, 1"]["replica_cpu_us"]
            alone, batched = (ceilings[f"{kind}, {size}"] for size in (1, stored()["batch"]))
            counts = sorted(int(each["per_second"] / replica) for each in (alone, batched))
            rows.append(
                {
                    "persistence": persistence,
                    "charge": words,
                    "charges/s, 1 per call": _ceiling(alone),
                    f"charges/s, {stored()['batch']} per call": _ceiling(batched),
                    "requests per CPU second of a replica": f"{replica:,.0f}",
                    "replicas, worked out": " to ".join(map(str, dict.fromkeys(counts))),
                }
            )
    return rows


def _ceiling(figures: dict[str, float]) -> str:
    return f"{figures['per_second']:,.0f} ({figures['busy']:.0%})"


def replicas() -> list[Row]:
    return [
        {
            "persistence": persistence,
            "charge": KINDS[name.partition(",")[0]],
            "replicas": name.partition(",")[2],
            "requests/s": f"{figures['per_second']:,.0f}",
            "replica CPU, µs": f"{figures['replica_cpu_us']:,.0f}",
            "Redis CPU, µs": f"{figures['redis_cpu_us']:,.0f}",
            "charges per call": f"{figures['charges_per_call']:.1f}",
            "new items": f"{figures['new_items']:.1f}" if figures["new_items"] else "",
        }
        for persistence, cells in stored()["replicas"].items()
        for name, figures in cells.items()
    ]


def memory() -> list[Row]:
    most = {"key": 1, "receipt": 2 * stored()["max_receipts"], "fingerprint": stored()["max_fingerprints"]}
    return [
        {
            "item": item,
            "bytes": size,
            "most per key": f"{most[item]:,}",
            "kB": f"{size * most[item] / 1e3:,.1f}",
        }
        for item, size in stored()["bytes"].items()
    ]


def soak() -> list[Row]:
    return [
        {
            "requests so far": f"{peaks['requests']:,.0f}",
            "Redis keys": f"{peaks['redis_keys']:.0f}",
            "Redis, MB": f"{peaks['redis_bytes'] / 1e6:.1f}",
            "larger replica, MB": f"{peaks['replica_bytes'] / 1e6:.1f}",
        }
        for peaks in stored()["soak"]
    ]


TABLES: Tables = {table.__name__: table for table in (method, fleet, replicas, memory, soak)}

if __name__ == "__main__":
    fill(PAGE, TABLES)
