"""Child processes that start with torch already imported, and that never outlive their parent."""

import atexit
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any, TypeVar

from gmlaas_shared.errors import GmlaasError

Result = TypeVar("Result")
Say = Callable[[Any], None]
# The longest that the main thread may block. With polars loaded, Ctrl-C does not end a wait with no timeout.
POLL_SECONDS = 0.2


class Processes:
    """Its methods may be called from several threads."""

    def __init__(self, preload: list[str]) -> None:
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(preload)
        self._lock, self._closed = threading.Lock(), False
        self._running: set[BaseProcess] = set()

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Its result. Any failure, the death of the process too, is a GmlaasError."""
        with self.start(_answer, function, *arguments) as result:
            return result  # type: ignore[no-any-return]

    @contextmanager
    def start(self, function: Callable[..., None], *arguments: Any) -> Iterator[Any]:
        """Run `function(say, *arguments)` until the block ends. Gives the first thing that it says."""
        receiver, sender = self._context.Pipe(duplex=False)
        process = self._context.Process(target=_child, args=(sender, dict(os.environ), function, arguments))
        with self._lock, sender:
            if self._closed:
                raise GmlaasError("the command was stopped")
            with _no_main(), _no_ctrl_c():
                process.start()
            self._running.add(process)
        try:
            with receiver:
                try:
                    message = receiver.recv()
                except EOFError:
                    process.join()
                    message = GmlaasError(f"its process died with exit code {process.exitcode}")
            if isinstance(message, GmlaasError):
                raise message
            yield message
        finally:
            with self._lock:
                _kill(process)
                self._running.discard(process)
            process.join()

    def close(self) -> None:
        self._closed = True
        while not self._lock.acquire(timeout=POLL_SECONDS):  # a start is waiting for torch to load
            _stop_forkserver()
        try:
            for process in self._running:
                _kill(process)
        finally:
            self._lock.release()


def one_line_error(error: BaseException) -> GmlaasError:
    cause = str(error) if isinstance(error, GmlaasError) else f"{type(error).__name__}: {error}"
    return GmlaasError(" ".join(cause.split()))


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
    sender: Connection, environment: dict[str, str], function: Callable[..., None], arguments: tuple[Any, ...]
) -> None:
    os.setsid()  # a process group of its own, so that what it starts can be killed with it
    threading.Thread(target=_follow_parent, daemon=True).start()
    os.environ.clear()
    os.environ.update(environment)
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


def _answer(say: Say, function: Callable[..., Any], *arguments: Any) -> None:
    say(function(*arguments))
