"""A `Host` in a process of its own, which may crash, hang, or hold another revision."""

import functools
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mamba_scan.bench import _host


class WorkerError(Exception):
    """The call failed. If `Worker.alive` is false, all that the worker held is gone too."""


class Worker:
    def __init__(
        self, package_parent: Path = Path(__file__).parents[2], timeout: float | None = None
    ) -> None:
        self.timeout = timeout
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", _host.__file__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=os.environ
                | {
                    "PYTHONPATH": os.pathsep.join([str(package_parent), *sys.path]),
                    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
                },
                # Ctrl-C is for the parent, which then closes this. Not a session of its own: Linux
                # shares a busy processor out by session, which would favour this side.
                process_group=0,
            )

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return functools.partial(self._call, method)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            self._connection.send((method, arguments))
            if not self._connection.poll(self.timeout):
                self.close()
                raise WorkerError(f"no answer in {self.timeout:.0f} s")
            error, result = self._connection.recv()
        except (EOFError, OSError):
            self.close()
            raise WorkerError(f"its process ended with status {self._process.returncode}") from None
        if error:
            raise WorkerError(error)
        return result
