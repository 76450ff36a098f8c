"""uvicorn's supervisor of several workers, made to stop at once and quietly whenever it is told to."""

import signal
from contextlib import suppress
from multiprocessing import resource_tracker
from socket import socket
from types import FrameType

from uvicorn import Config
from uvicorn.supervisors import Multiprocess


class _Stop(BaseException):
    pass


class Supervisor(Multiprocess):
    def __init__(self, config: Config, sockets: list[socket]) -> None:
        self._checking = False
        super().__init__(config, sockets=sockets)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._stop)

    def init_processes(self) -> None:
        """Workers start with Ctrl-C blocked, as it would give tracebacks in their imports."""
        resource_tracker.ensure_running()  # first, because starting it unblocks the signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            super().init_processes()
        finally:
            allow_ctrl_c()

    def keep_subprocess_alive(self) -> None:
        """A health check may wait a minute for a worker that is starting or ending. A stop cuts it short."""
        with suppress(_Stop):
            self._checking = True
            if not self.signal_queue:
                super().keep_subprocess_alive()
            self._checking = False

    def terminate_all(self) -> None:
        for listener in self.sockets:  # else new connections would wait, unanswered, while the workers drain
            listener.close()
        super().terminate_all()

    def _stop(self, number: int, frame: FrameType | None) -> None:
        self.signal_queue.append(number)
        if self._checking:
            self._checking = False
            raise _Stop


def allow_ctrl_c() -> None:
    """A worker calls this once uvicorn handles its signals."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
