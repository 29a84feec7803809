"""The job process as its supervisor sees it."""

import contextlib
import signal
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Connection

from uapforge.worker.messages import Failed, Order


class JobProcess:
    def __init__(self, device: str) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", "uapforge.worker.job_process", str(theirs.fileno()), device]
            self.process = subprocess.Popen(command, pass_fds=[theirs.fileno()], start_new_session=True)
        self.pipe = Connection(ours.detach())

    def fault_at_start(self) -> str | None:
        """Waits until it has tried its device. One that was killed tells nothing of the machine."""
        try:
            first = self.pipe.recv()
        except (EOFError, OSError):
            killed = self.process.wait() == -signal.SIGKILL
            return None if killed else f"{self.cause_of_death()} as it started; the log above has the cause"
        return first.failure.message if isinstance(first, Failed) else None

    def give(self, order: Order) -> None:
        """From a thread: a large checkpoint fills the pipe until a new process has imported torch."""

        def send() -> None:
            with contextlib.suppress(OSError):  # its death shows when the pipe is read
                self.pipe.send(order)

        threading.Thread(target=send, daemon=True).start()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        self.pipe.close()

    def cause_of_death(self) -> str:
        code = self.process.wait()
        if code >= 0:
            return f"the job's process exited with status {code}"
        hint = ", perhaps for lack of memory" if code == -signal.SIGKILL else ""
        return f"the job's process was killed by {signal.Signals(-code).name}{hint}"
