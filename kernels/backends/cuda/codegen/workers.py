"""Running NVRTC in several processes, as a lock around its parser limits what threads can gain."""

import contextlib
import marshal
import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence

from functrace.kernels.backends.cuda.codegen import compiler

_IN_THIS_PROCESS = 3  # calls at once, which seldom wait for that lock
_MAX_WORKERS = 16

_own, _others = threading.Semaphore(_IN_THIS_PROCESS), threading.Semaphore(_MAX_WORKERS)
_idle: list["subprocess.Popen[bytes]"] = []
_compilations: list[None] = []  # one for each that is under way


def _start() -> "subprocess.Popen[bytes]":
    name = os.path.basename(sys.executable or "")
    if getattr(sys, "frozen", False) or "python" not in name.lower():
        raise OSError("the executable is an application, not an interpreter")
    command, pipe = [sys.executable, "-I", "-S", compiler.__file__], subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)


def _stop(worker: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(OSError), worker:
        worker.kill()


def _stop_idle() -> None:
    with contextlib.suppress(IndexError):
        while True:
            _stop(_idle.pop())


def _by_worker(request: tuple[str, str, list[str], str]) -> tuple[str, bytes, bytes]:
    try:
        worker = _idle.pop()
    except IndexError:
        worker = _start()
    assert worker.stdin and worker.stdout
    try:
        marshal.dump(request, worker.stdin)
        worker.stdin.flush()
        result = marshal.load(worker.stdout)
    except BaseException:
        _stop(worker)
        raise
    _idle.append(worker)
    if not _compilations:  # Ctrl-C has ended this one, which did not wait for its threads
        _stop_idle()
    return result  # type: ignore[no-any-return]


def compiled(
    path: str, source: str, options: Sequence[str], output: str
) -> tuple[str, bytes, bytes]:
    """As `compiler.compiled`. Whatever fails in a worker is tried again here."""
    request = path, source, list(options), output
    if _own.acquire(blocking=False):
        try:
            return compiler.compiled(*request)
        finally:
            _own.release()
    with _others, contextlib.suppress(OSError, EOFError, ValueError):
        if not (result := _by_worker(request))[0]:
            return result
    return compiler.compiled(*request)


@contextlib.contextmanager
def stopped_afterwards() -> Iterator[None]:
    """No worker outlives the compilation of a program."""
    _compilations.append(None)
    try:
        yield
    finally:
        _compilations.pop()
        _stop_idle()
