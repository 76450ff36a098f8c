"""Run a command, then print its seconds, its processes' CPU seconds and the largest one's megabytes.

A child's peak memory starts from its parent's, so that parent has to be as small as this.
"""

import ctypes
import os
import resource
import sys
import time
from contextlib import suppress

PR_SET_CHILD_SUBREAPER = 36

if __name__ == "__main__":
    # A fork server outlives the command. Only by adopting it does its workers' time get counted.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    began = time.perf_counter()
    _, status = os.waitpid(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
    seconds = time.perf_counter() - began
    with suppress(ChildProcessError):
        while True:
            os.wait()
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 // 10**6)
    sys.exit(os.waitstatus_to_exitcode(status))
