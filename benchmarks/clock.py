"""Run a command, then print its seconds, CPU seconds and peak megabytes.

A child's peak memory starts from its parent's, so that parent has to be as small as this.
"""

import os
import sys
import time

if __name__ == "__main__":
    began = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
    print(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 // 10**6)
    sys.exit(os.waitstatus_to_exitcode(status))
