"""Child processes that start with torch already imported, and that never outlive their parent."""

import atexit
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any, Self, TypeVar

from gmlaas_shared.errors import GmlaasError

Result = TypeVar("Result")
Send = Callable[[Any], None]  # from a child to its parent
# The longest that the main thread may block. With polars loaded, Ctrl-C does not end a wait with no timeout.
POLL_SECONDS = 0.2


class ProcessPool:
    """Runs `jobs` jobs at a time. A job is a thread that leaves its work to processes, by `call` and `start`.

    So a crash takes nothing else with it, and no job shares torch's random state with another.
    """

    def __init__(self, jobs: int = 1, preload: Sequence[str] = ()) -> None:
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(list(preload))
        self._threads = ThreadPoolExecutor(jobs)
        self._lock, self._closed = threading.Lock(), False
        self._running: set[BaseProcess] = set()

    def submit(self, job: Callable[..., Result], *arguments: Any) -> Future[Result]:
        return self._threads.submit(job, *arguments)

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Its result, from a new process on one core. Any failure, a crash too, is a GmlaasError."""
        with self.start(_answer, function, *arguments) as result:
            return result  # type: ignore[no-any-return]

    @contextmanager
    def start(self, function: Callable[..., None], *arguments: Any) -> Iterator[Any]:
        """Run `function(send, *arguments)` until the block ends. Gives the first thing that it sends."""
        # The parent removes the child's temporary files, since the child is killed.
        with tempfile.TemporaryDirectory(prefix="gmlaas-") as folder:
            receiver, sender = self._context.Pipe(duplex=False)
            given = sender, dict(os.environ), folder, function, arguments
            process = self._context.Process(target=_child, args=given)
            with self._lock, sender:
                if self._closed:
                    raise GmlaasError("the command was stopped")
                with _no_main(), _no_ctrl_c():
                    process.start()
                self._running.add(process)
            try:
                yield _first_message(receiver, process)
            finally:
                with self._lock:
                    _kill(process)
                    self._running.discard(process)
                process.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """End every process, and with them the jobs."""
        self._closed = True
        while not self._lock.acquire(timeout=POLL_SECONDS):  # a start is waiting for torch to load
            _stop_forkserver()
        try:
            for process in self._running:
                _kill(process)
        finally:
            self._lock.release()
        self._threads.shutdown(cancel_futures=True)


def as_finished[Result](
    futures: Collection[Future[Result]], meanwhile: Callable[[], object] = lambda: None
) -> Iterator[Future[Result]]:
    """Like `as_completed`, but it hears Ctrl-C, and calls `meanwhile` several times a second."""
    waiting = set(futures)
    while waiting:
        meanwhile()
        done, waiting = wait(waiting, POLL_SECONDS, FIRST_COMPLETED)
        yield from done


def one_line_error(error: BaseException) -> GmlaasError:
    cause = str(error) if isinstance(error, GmlaasError) else f"{type(error).__name__}: {error}"
    return GmlaasError(" ".join(cause.split()))


def _first_message(receiver: Connection, process: BaseProcess) -> Any:
    with receiver:
        try:
            message = receiver.recv()
        except EOFError:
            process.join()
            raise GmlaasError(f"its process died with exit code {process.exitcode}") from None
    if isinstance(message, GmlaasError):
        raise message
    return message


def _kill(process: BaseProcess) -> None:
    """With any processes that it started."""
    assert process.pid is not None
    process.kill()
    with suppress(ProcessLookupError, PermissionError):  # macOS gives the second for a group that has ended
        os.killpg(process.pid, signal.SIGKILL)


@atexit.register
def _stop_forkserver() -> None:
    """Left alone, it first finishes importing torch. multiprocessing has no public way to stop it."""
    server: Any = forkserver._forkserver
    if server._forkserver_pid is not None:
        with suppress(OSError):
            os.kill(server._forkserver_pid, signal.SIGKILL)
            server._stop()


@contextmanager
def _no_ctrl_c() -> Iterator[None]:
    """Processes started in this block never get Ctrl-C, so they print no traceback. The parent ends them."""
    resource_tracker.ensure_running()  # first, since starting it unblocks the signal
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def _no_main() -> Iterator[None]:
    """multiprocessing would run the caller's script again in each child."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _child(
    sender: Connection,
    environment: dict[str, str],
    folder: str,
    function: Callable[..., None],
    arguments: tuple[Any, ...],
) -> None:
    os.setsid()  # a process group of its own, so that what it starts can be killed with it
    threading.Thread(target=_follow_parent, daemon=True).start()
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = folder
    try:
        function(sender.send, *arguments)
    except Exception as error:
        sender.send(one_line_error(error))


def _follow_parent() -> None:
    """Even after `kill -9`."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.killpg(os.getpid(), signal.SIGKILL)


def _answer(send: Send, function: Callable[..., Any], *arguments: Any) -> None:
    import torch
    from threadpoolctl import threadpool_limits

    # Threads crawl when cores are shared, and their number changes how sums round.
    torch.set_num_threads(1)
    threadpool_limits(1)
    send(function(*arguments))
