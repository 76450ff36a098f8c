"""What the gateway adds to a real upstream: latency at one connection, and throughput at many."""

from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer
from tests.deployments.servers import deployment
from typer import Option

import gmlaas
from benchmarks.endpoints import Endpoint, Load
from benchmarks.processes import Processes
from benchmarks.results import Results
from benchmarks.servers import gmlaas_server
from benchmarks.timing import check_labels, record, require
from benchmarks.victims import victims
from benchmarks.wires import BINARY, LISTS
from benchmarks.workloads import MANY_CONNECTIONS, SMALL, WORKLOADS
from gmlaas_server.inference.predictor import load_predictor

DIRECT, GATEWAY = "direct", "through the gateway"


def main(
    upstream: Annotated[list[str] | None, Option(help="triton, kserve or mlserver. By default, all.")] = None,
    dataset: str = "Cora",
    seconds: Annotated[int, Option(min=1, help="For each measurement, at least.")] = 2,
    rounds: Annotated[int, Option(min=1)] = 3,
    out: Path = Path("out/gateway.json"),
) -> None:
    """Time 12-node subgraphs in interleaved rounds. The gateway checks a key and charges in Redis."""
    require("redis-server", "wrk")
    results = Results(datasets={"node": dataset}, rounds=rounds, seconds=seconds)
    victim = victims(results.datasets)["node"]
    own = load_predictor(victim, "cpu")
    queries = WORKLOADS[SMALL].queries(own.data)
    expected = [own.logits(query).argmax(1).tolist() for query in queries]
    for server in upstream or ["triton", "kserve", "mlserver"]:
        with ExitStack() as stack:
            endpoints = _start(stack, server, victim)
            for endpoint in endpoints:
                check_labels(endpoint, queries, expected)
            for _ in range(rounds):
                for connections in (1, MANY_CONNECTIONS):
                    for endpoint in endpoints:
                        record(results, endpoint, Load(SMALL, connections), queries)
        _show(results, server)
    results.save(out)
    print(f"Saved to {out}")


def _start(stack: ExitStack, server: str, victim: Path) -> list[Endpoint]:
    """The upstream is asked directly in the form that the gateway uses, and so does the same work."""
    folder = Path(stack.enter_context(TemporaryDirectory()))
    url, pid = stack.enter_context(deployment(server, victim, folder))
    info = gmlaas.import_deployment(url, model="hard", dataset=victim, out=folder / "node")
    assert info.upstream is not None
    interface = info.upstream.interface
    return [
        Endpoint(
            f"{server} {DIRECT}", url + interface.path, BINARY if interface.binary else LISTS, Processes(pid)
        ),
        stack.enter_context(gmlaas_server(f"{server} {GATEWAY}", [folder / "node"])),
    ]


def _show(results: Results, server: str) -> None:
    def figures(connections: int, figure: str) -> list[float]:
        return [
            results.cell(SMALL, connections, f"{server} {way}").median(figure) for way in (DIRECT, GATEWAY)
        ]

    direct_ms, gateway_ms = figures(1, "p50_ms")
    direct_rate, gateway_rate = figures(MANY_CONNECTIONS, "per_second")
    upstream_cpu, gateway_cpu = figures(MANY_CONNECTIONS, "cpu_ms")
    print(
        f"{server}: median {direct_ms:.2f} ms, and {gateway_ms - direct_ms:.2f} ms added; "
        f"{direct_rate:,.0f} requests/s, and {gateway_rate / direct_rate:.0%} of that through the gateway; "
        f"CPU for a request {upstream_cpu:.2f} ms, and {gateway_cpu:.2f} ms in the gateway and its Redis"
    )


if __name__ == "__main__":
    typer.run(main)
