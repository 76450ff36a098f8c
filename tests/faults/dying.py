"""Makes a `Command` die as by `kill -9` at a chosen point of its work."""

import os
import pkgutil
import signal
from itertools import count


def die_at(target, text, number):
    """Just before the `number`th call of `module:Class.method` that has `text` in an argument."""
    owner, _, name = target.rpartition(".")
    original, calls = pkgutil.resolve_name(target), count(1)

    def method(*arguments):
        if text in str(arguments) and next(calls) == number:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*arguments)

    setattr(pkgutil.resolve_name(owner), name, method)
