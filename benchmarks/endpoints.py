"""One way to ask one running server."""

import subprocess
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import httpx

from benchmarks.processes import Processes
from benchmarks.wires import Wire
from benchmarks.workloads import task_of
from gmlaas_shared.query import Query

# A new connection each time: uvicorn closes idle ones after about one measurement.
CLIENT = httpx.Client(timeout=120, limits=httpx.Limits(max_keepalive_connections=0), trust_env=False)


class Load(NamedTuple):
    workload: str
    connections: int


@dataclass(frozen=True)
class Endpoint:
    name: str
    url: str  # in which {task} stands for the query's
    wire: Wire
    processes: Processes = field(default_factory=Processes)
    setup: str = ""  # endpoints of one name compete, and the fastest stands for them
    key: str = ""
    usage_url: str = ""  # if the server counts queries
    takes: Callable[[Load], bool] = lambda load: True

    def request(self, query: Query) -> httpx.Request:
        body, headers = self.wire.request(query)
        url = self.url.format(task=task_of(query))
        return httpx.Request("POST", url, content=body, headers=headers | self._authorization())

    def send(self, query: Query) -> httpx.Response:
        request = self.request(query)
        if not self.wire.grpc:
            return CLIENT.send(request).raise_for_status()
        command = ["nghttp", "--timeout=120", "--data=-", *header_flags(request.headers), self.url]
        return httpx.Response(200, content=subprocess.check_output(command, input=request.content))

    def labels(self, query: Query) -> list[int]:
        return self.wire.labels(self.send(query), query.rows)

    def counted(self) -> int:
        """Queries that the server has charged to the key."""
        usage = CLIENT.get(self.usage_url, headers=self._authorization()).raise_for_status()
        return int(usage.json()["queries"])

    def _authorization(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self.key}"} if self.key else {}


def header_flags(headers: Mapping[str, str]) -> list[str]:
    """For nghttp and h2load, which add the host and length themselves."""
    return [f"--header={name}: {headers[name]}" for name in headers if name not in ("host", "content-length")]
