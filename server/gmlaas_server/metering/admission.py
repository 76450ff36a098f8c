"""What keeps one client from crowding out the others: a bounded queue, and turns in the threads."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from gmlaas_shared.errors import Refusal, Unavailable
from gmlaas_shared.query import Query

Result = TypeVar("Result")

LARGE_BYTES = 2 * 2**20  # decoding or checking more than this would hold up the loop
JSON_WEIGHT = 16  # a byte of JSON counts as so many, for it takes that much longer
TURN_SECONDS = 0.01  # after which a key starts no further job until the others have had their turn
WORK_PER_QUERY = 1000  # nodes and edges that each query pays for


def unpaid_work(query: Query) -> int:
    """What counts against the limit on work. Every node and edge sent does, whether a target or not."""
    nodes = 0 if query.x is None else len(query.x)
    return max(0, nodes + query.edge_count - WORK_PER_QUERY * query.rows)


class Quota:
    """A fixed amount, of which no key may hold more than it leaves free. So one key gets half at most."""

    def __init__(self, size: int, unit: str) -> None:
        self._free, self._unit = size, unit
        self._held: dict[str, int] = {}

    def take(self, account: str, amount: int) -> None:
        held = self._held.get(account, 0) + amount
        if held > self._free - amount:
            cause = f"the server is overloaded: its queue has no room for more {self._unit} of this key"
            raise Unavailable(cause, retry_after=1)
        self._held[account] = held
        self._free -= amount

    def release(self, account: str, amount: int) -> None:
        self._free += amount
        if held := self._held.pop(account, 0) - amount:
            self._held[account] = held


class QueueSlot:
    """One request's part of the queue, from before its body is read until its answer is ready."""

    def __init__(
        self, account: str, requests: Quota, space: Quota, on_refusal: Callable[[str, Refusal], None]
    ) -> None:
        self._account, self._requests, self._space, self._bytes = account, requests, space, 0
        self._on_refusal = on_refusal

    def __enter__(self) -> "QueueSlot":
        try:
            self._requests.take(self._account, 1)
        except Refusal as refusal:
            self._on_refusal(self._account, refusal)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._requests.release(self._account, 1)
        self._space.release(self._account, self._bytes)
        if isinstance(error, Refusal):
            self._on_refusal(self._account, error)

    def grow(self, size: int) -> None:
        """Make room for a body of `size` bytes."""
        if size > self._bytes:
            self._space.take(self._account, size - self._bytes)
            self._bytes = size


class Threads:
    """For work that would stall the loop. A key has one thread at most, and keys take turns."""

    def __init__(self, count: int = 2) -> None:
        self._pool = ThreadPoolExecutor(count)
        self._queues: WeakValueDictionary[str, _KeyQueue] = WeakValueDictionary()

    async def run(self, key: str, work: Callable[[], Result]) -> Result:
        queue, outcome = self._queues.setdefault(key, _KeyQueue()), Future[Result]()
        queue.jobs.append((work, outcome))
        async with queue.lock:
            while not outcome.done():
                await asyncio.get_running_loop().run_in_executor(self._pool, queue.take_turn)
        return outcome.result()


class _KeyQueue:
    """One key's jobs. Short ones share a turn, as passing the GIL to and fro would cost more than they do."""

    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self.jobs: deque[tuple[Callable[[], Any], Future[Any]]] = deque()

    def take_turn(self) -> None:
        end = time.monotonic() + TURN_SECONDS
        while self.jobs and time.monotonic() < end:
            work, outcome = self.jobs.popleft()
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)
