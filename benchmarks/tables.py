"""Stored results as tables, for the terminal and docs/results/performance.md."""

from collections.abc import Callable, Mapping

from benchmarks.peers import CUSTOM, GRPC, LITSERVE, REST
from benchmarks.results import Cell, Results
from benchmarks.servers import GMLAAS, IMPORTED
from benchmarks.workloads import LARGE, MANY_CONNECTIONS, WORKLOADS
from gmlaas.experiments.tables import Row, markdown

PYG, OWN = "PyG's forward pass alone", "gmlaas's forward pass alone"
UNDEFENDED, AS_JSON = "none", "none, in JSON"

Tables = Mapping[str, Callable[[Results], list[Row]]]


def against_peers(results: Results) -> list[Row]:
    """Throughput as a multiple of the best peer's, each in its best set-up."""
    rows: list[Row] = []
    for workload, connections in _loads(results):
        ours, imported, custom, *peers = (
            _best(results, workload, connections, name)
            for name in (GMLAAS, IMPORTED, CUSTOM, REST, GRPC, LITSERVE)
        )
        peer = max(peers, key=Cell.median)
        lowest_p99 = min(each.median("p99_ms") for each in peers)
        over_bare = ""
        if workload == LARGE:  # where the forward pass is most of the work
            alone = results.cell(workload, connections, GMLAAS, "workers=1")  # the pass has one core too
            over_bare = f"{_best(results, workload, 0, PYG).median() / alone.median():.2f}x"
        rows.append(
            {
                "workload": workload,
                "connections": connections,
                "best peer": peer.name,
                "throughput": f"{ours.median() / peer.median():.2f}x",
                "p99 ms": f"{ours.median('p99_ms'):.2f}",
                "lowest p99 of a peer": f"{lowest_p99:.2f}",
                "one worker's time over PyG's pass": over_bare,
                "imported model": f"{imported.median() / peer.median():.2f}x",
                "over the custom route": f"{ours.median() / custom.median():.2f}x",
            }
        )
    return rows


def servers(results: Results) -> list[Row]:
    keys = dict.fromkeys((cell.workload, cell.connections, cell.name) for cell in results.cells)
    return [
        {
            "workload": cell.workload,
            "connections": cell.connections or "",
            "server": cell.name,
            "requests/s": f"{cell.median():,.0f}",
            "range of rounds": " to ".join(
                f"{f(t.per_second for t in cell.rounds):,.0f}" for f in (min, max)
            ),
            **{f"{name} ms": f"{cell.median(f'{name.lower()}_ms'):.2f}" for name in ("p50", "p99", "CPU")},
            "best set-up": cell.setup,
        }
        for cell in (_best(results, *key) for key in keys)
    ]


def defended_rates(results: Results) -> list[Row]:
    def entry(cell: Cell, base: Cell) -> str:
        return f"{cell.median():,.0f} ({cell.median() / base.median():.0%})"

    return _by_defense(results, MANY_CONNECTIONS, entry)


def defended_times(results: Results) -> list[Row]:
    def entry(cell: Cell, base: Cell) -> str:
        return f"{cell.median('p50_ms'):,.1f} ({cell.median('p50_ms') / base.median('p50_ms'):.1f}x)"

    return [
        {**row, "peak memory, MB": f"{results.peak_megabytes[str(row['defense'])]:,}"}
        for row in _by_defense(results, 1, entry)
    ]


def devices(results: Results) -> list[Row]:
    rows: list[Row] = []
    for workload, connections in _loads(results):
        cpu, gpu = (_best(results, workload, connections, device) for device in ("cpu", "cuda"))
        rows.append(
            {
                "workload": f"{results.datasets[WORKLOADS[workload].task]}, {workload}",
                "connections": connections,
                "CPU, requests/s": f"{cpu.median():,.0f}",
                "GPU, requests/s": f"{gpu.median():,.0f}",
                "GPU over CPU": f"{gpu.median() / cpu.median():.2f}x",
            }
        )
    return rows


def method(results: Results) -> list[Row]:
    timings = [timing for cell in results.cells for timing in cell.rounds]
    busiest = max(timing.generator_seconds / timing.seconds for timing in timings)
    return [
        {
            "hardware": results.machine,
            "versions": ", ".join(map(" ".join, results.versions.items())),
            "rounds": f"{results.rounds}, of at least {results.seconds} s",
            "load generator, at most": f"{busiest:.0%} of a core",
        }
    ]


def show(results: Results, tables: Tables) -> None:
    for table in tables.values():
        print(markdown(table(results)))


def _by_defense(results: Results, connections: int, entry: Callable[[Cell, Cell], str]) -> list[Row]:
    return [
        {"defense": name}
        | {
            f"{results.datasets[WORKLOADS[load[0]].task]}, {load[0]}": entry(
                _best(results, *load, name), _best(results, *load, UNDEFENDED)
            )
            for load in _loads(results)
            if load[1] == connections
        }
        for name in dict.fromkeys(cell.name for cell in results.cells)
    ]


def _loads(results: Results) -> list[tuple[str, int]]:
    return list(
        dict.fromkeys((cell.workload, cell.connections) for cell in results.cells if cell.connections)
    )


def _best(results: Results, workload: str, connections: int, name: str) -> Cell:
    """The fastest of the set-ups that were timed in every round."""
    rivals = results.rivals(workload, connections, name)
    return max((cell for cell in rivals if len(cell.rounds) == results.rounds), key=Cell.median)


SERVERS: Tables = {"servers": servers, "against the peers": against_peers, "servers, method": method}
DEFENSES: Tables = {
    "defended rates": defended_rates,
    "defended times": defended_times,
    "defenses, method": method,
}
