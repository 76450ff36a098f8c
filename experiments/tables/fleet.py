"""How far one Redis carries a fleet, from what `benchmarks.fleet` stored."""

from experiments.tables.records import stored
from gmlaas.experiments.tables import Row

FLEET = stored("fleet/fleet.json")
KINDS = {"plain": "plain", "receipt": "receipt", "evidence": "evidence", "both": "receipt, evidence"}


def method() -> list[Row]:
    return [
        {
            "machine": FLEET["machine"],
            "cores taken by other work": f"{max(0, FLEET['other_cores']):.1f}",
            "Redis": FLEET["redis"],
            "connections": FLEET["connections"],
            "rounds": f"{FLEET['rounds']} of {FLEET['seconds']} s",
        }
    ]


def replicas() -> list[Row]:
    rows: list[Row] = []
    for persistence, ceilings in FLEET["ceiling"].items():
        for kind, words in KINDS.items():
            replica = 1e6 / FLEET["replicas"][persistence][f"{kind}, 1"]["replica_cpu_us"]
            alone, batched = (ceilings[f"{kind}, {size}"]["per_second"] for size in (1, FLEET["batch"]))
            counts = sorted({int(alone / replica), int(batched / replica)})
            rows.append(
                {
                    "persistence": persistence,
                    "charge": words,
                    "charges/s, 1 per call": f"{alone:,.0f}",
                    f"{FLEET['batch']} per call": f"{batched:,.0f}",
                    "a replica's requests per CPU second": f"{replica:,.0f}",
                    "replicas": " to ".join(map(str, counts)),
                }
            )
    return rows


def memory() -> list[Row]:
    most = {"key": 1, "receipt": 2 * FLEET["max_receipts"], "fingerprint": FLEET["max_fingerprints"]}
    return [
        {"item": item, "bytes": size, "most kB per key": f"{size * most[item] / 1e3:,.1f}"}
        for item, size in FLEET["bytes"].items()
    ]


def soak() -> list[Row]:
    """The peaks of the second part of the time, when the bounds have been reached, and of the last."""
    return [
        {
            "requests so far": f"{peaks['requests']:,.0f}",
            "Redis, MB": f"{peaks['redis_bytes'] / 1e6:.1f}",
            "larger replica, MB": f"{peaks['replica_bytes'] / 1e6:.1f}",
        }
        for peaks in (FLEET["soak"][1], FLEET["soak"][-1])
    ]
