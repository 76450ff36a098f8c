"""The command line. Its commands load only once Ctrl-C is handled."""

import gc
from importlib import import_module
from typing import Any

from gmlaas import interrupts

# Importing torch makes millions of lasting objects. Searching them for garbage slows start-up.
GC_THRESHOLD = 100_000


def main() -> None:
    gc.set_threshold(GC_THRESHOLD)
    with interrupts.handled():
        from gmlaas.cli.commands import run

        run()


def __getattr__(name: str) -> Any:
    if name != "app":
        raise AttributeError(f"module 'gmlaas.cli' has no attribute {name!r}")
    return import_module("gmlaas.cli.commands").app
