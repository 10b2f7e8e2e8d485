"""Naming a process that is killed. MPICH's launcher reports only a host and a process ID."""

import contextlib
import os
import subprocess

_LAUNCHER_PIPE = "PMI_FD"
# A process that ends in good order writes a line. Otherwise its pipe just closes.
_SCRIPT = 'read -r line || printf "%s\\n" "$0" >&2'


class Watchdog:
    """A shell that outlives this process by a moment, and prints `last_words` unless dismissed.

    It holds the launcher's pipe open, so the launcher learns of the death only afterwards. That
    then kills each other process together with its watchdog, so only the first is named.
    """

    def __init__(self, last_words: str) -> None:
        self._shell: subprocess.Popen[bytes] | None = None
        if os.name == "posix" and _LAUNCHER_PIPE in os.environ:
            with contextlib.suppress(OSError, ValueError):  # a job can do without
                self._shell = subprocess.Popen(
                    ["/bin/sh", "-c", _SCRIPT, last_words],
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    pass_fds=[int(os.environ[_LAUNCHER_PIPE])],
                )
            os.register_at_fork(after_in_child=self._let_go)

    def _let_go(self) -> None:
        """A forked child, such as a data loader, must not keep the pipe open."""
        if self._shell and self._shell.stdin:
            self._shell.stdin.close()
            self._shell.returncode = 0
        self._shell = None

    def dismiss(self) -> None:
        shell, self._shell = self._shell, None
        if shell:
            shell.communicate(b"\n")
