"""Ctrl-C and SIGTERM on the command line: clean up, print nothing, and exit with 128 plus the signal.

Python's own KeyboardInterrupt is not enough. Raised inside a library, it may be swallowed, come out as
another error, or abort the process. This module imports nothing slow, so that it is in place first.
"""

import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

DEFAULTS: dict[int, Any] = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
REPEAT_SECONDS = 0.5
CLEANUP_SECONDS = 10  # for which a second Ctrl-C is ignored


class _Handler:
    def __init__(self) -> None:
        self.exit_code: int | None = None  # set by the first signal
        self.ending = False
        self._since = 0.0

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.exit_code is None:
            self.exit_code, self._since = 128 + number, time.monotonic()
            if _only_loading(frame):
                os._exit(self.exit_code)
            # Raise again and again, in case a library swallows it, or a destructor, which would print it.
            sys.unraisablehook = lambda unraisable: None
            signal.signal(signal.SIGALRM, self)
            signal.setitimer(signal.ITIMER_REAL, REPEAT_SECONDS, REPEAT_SECONDS)
        elif sys.exception() and time.monotonic() < self._since + CLEANUP_SECONDS:
            return  # it is on its way out
        if not self.ending:
            raise KeyboardInterrupt


@contextmanager
def handled() -> Iterator[None]:
    """Around a whole command. The process must end after it."""
    handler = _Handler()
    for number, default in DEFAULTS.items():
        if signal.getsignal(number) == default:  # a shell has its background jobs ignore Ctrl-C
            signal.signal(number, handler)
    try:
        yield
    finally:
        handler.ending = True
        if handler.exit_code is not None:
            signal.setitimer(signal.ITIMER_REAL, 0)
            # After an interrupt inside exec(), as in any dataclass, CPython would end by the signal
            # and ignore the exit code. The next exec() makes it forget.
            exec("")
            sys.exit(handler.exit_code)  # in place of whatever error the interrupt turned into


def restore_defaults() -> None:
    """For a command that handles signals itself."""
    for number, default in DEFAULTS.items():
        if isinstance(signal.getsignal(number), _Handler):
            signal.signal(number, default)


def _only_loading(frame: FrameType | None) -> bool:
    """Whether a command is still importing its modules, and so has nothing to clean up.

    That is when torch loads, which aborts if it is interrupted in its C++ code.
    """
    importing = [
        each.f_globals.get("__name__", "")
        for each, _ in traceback.walk_stack(frame)
        if each.f_code.co_name == "<module>"
    ]
    claims: Any = sys.modules.get("gmlaas_shared.storage.claims")  # half imported, or not at all
    writing = hasattr(claims, "any_claimed") and claims.any_claimed()
    return any(name.startswith("gmlaas") for name in importing) and not writing
