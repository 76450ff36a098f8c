"""Throughput, time and memory, from what `benchmarks` and its `defenses`, `features` and `attacks` stored."""

from benchmarks import attacks, features, tables
from benchmarks.results import Results
from benchmarks.servers import GMLAAS
from benchmarks.workloads import LARGE

from experiments.tables.records import stored
from gmlaas.experiments.tables import Row

SERVERS = Results.model_validate(stored("throughput/servers.json"))
DEFENDED = Results.model_validate(stored("throughput/defenses.json"))

# The input and the variant of the rows that are shown for each command.
COMMANDS = {
    "start": [("", "--help"), ("", "keys list")],
    "load": [("arxiv-sized", "csv"), ("arxiv-sized", "npz"), ("Mutagenicity", "tu")],
    "train": [("cora-1x", ""), ("arxiv-sized", "")],
    "import": [("cora-10x", "")],
    "defend": [("Actor", "decoy"), ("Actor", "reprogram"), ("Actor", "meco")],
    "evaluate": [("arxiv-sized", "")],
    "verify": [("cora-10x", "")],
    "audit": [("cora-10x", "--candidates none"), ("Actor", "default")],
}
ATTACKS = ("boundary", "trident", "mimic", "near-copies", "active")


def method() -> list[Row]:
    return tables.method(SERVERS)


def peers() -> list[Row]:
    return tables.SERVERS["against the peers"](SERVERS)


def rates() -> list[Row]:
    """Of gmlaas under load, with Redis's default persistence and with that of the compose file."""
    loaded = [row for row in tables.servers(SERVERS) if row["connections"] not in ("", 1)]
    synced = {row["workload"]: row["requests/s"] for row in loaded if "compose" in str(row["server"])}
    return [
        {name: row[name] for name in ("workload", "requests/s", "range of rounds")}
        | {"with each charge on disk": synced[row["workload"]]}
        for row in loaded
        if row["server"] == GMLAAS
    ]


def defended() -> list[Row]:
    large = f"{DEFENDED.datasets['node']}, {LARGE}"
    return [
        {**rate, f"{large}, ms": time[large]}
        for rate, time in zip(tables.defended_rates(DEFENDED), tables.defended_times(DEFENDED), strict=True)
    ]


def commands() -> list[Row]:
    rows: list[Row] = []
    for measure in features.stored().measures:
        case, ours, floor = (measure.input, measure.variant), measure.ours, measure.floor
        if case in COMMANDS[measure.feature]:
            rows.append(
                {
                    "command": measure.feature,
                    "case": ", ".join(filter(None, case)),
                    "seconds": f"{ours.seconds:.1f}",
                    "peak MB": f"{ours.peak_megabytes:,}",
                    "CPU over floor": f"{ours.cpu_seconds / floor.cpu_seconds:.1f}x" if floor else "",
                }
            )
    return rows


def attack_times() -> list[Row]:
    return [
        {name: row[name] for name in ("attack", "queries", "requests", "seconds", "peak MB", "oracle")}
        for row in attacks.attack_rows(attacks.stored())
        if row["victim"] == "Actor" and row["attack"] in ATTACKS
    ]


def loopback() -> list[Row]:
    return attacks.loopback_rows(attacks.stored())
