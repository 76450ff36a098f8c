"""Child processes that start with torch already imported, and that never outlive the audit."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any, TypeVar

from gmlaas_shared.errors import GmlaasError

Result = TypeVar("Result")
Say = Callable[[Any], None]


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
                raise GmlaasError("the audit was stopped")
            with _no_main():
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
                process.kill()
                self._running.discard(process)
            process.join()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for process in self._running:
                process.kill()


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
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its children
    threading.Thread(target=_follow_parent, daemon=True).start()
    os.environ.clear()
    os.environ.update(environment)
    try:
        function(sender.send, *arguments)
    except Exception as error:
        cause = str(error) if isinstance(error, GmlaasError) else f"{type(error).__name__}: {error}"
        sender.send(GmlaasError(" ".join(cause.split())))


def _follow_parent() -> None:
    """Even after `kill -9`."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _answer(say: Say, function: Callable[..., Any], *arguments: Any) -> None:
    say(function(*arguments))
