"""The device's one queue: recording commands, submitting them and waiting for them.

Any thread records, but only the queue's own submits and polls. That has two uses.

- Between two submissions a GPU is idle for tens of microseconds. So while it has work in hand, the
  commands of short calls collect, and that thread submits them together before it runs out.
- wgpu aborts if it learns in a submission or a poll that the device is lost. With
  `aborts.py` it ends only that thread.
"""

import atexit
import collections
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, NamedTuple

from functrace.core.errors import DeviceError
from functrace.core.locks import hold_during_fork
from functrace.kernels.backends.wgpu.aborts import stop_instead_of_aborting
from functrace.kernels.backends.wgpu.native import NULL, WgpuError, connection, ffi, lib

_IN_HAND = 2  # unfinished submissions: one that runs, and the next
_MAX_AHEAD = 64  # of those; the host then waits
_MOMENT = 1e-3  # seconds, in which a thread that has been woken will usually answer
_ABORTED = "a submission or a wait failed, and wgpu has printed why"

LOCK = threading.RLock()  # held from the first command that belongs together to the last
hold_during_fork(LOCK)


class _Submission(NamedTuple):
    """Once it has been sent, the `doomed` buffers are destroyed and `then` is called. With a list
    for its `refusals`, an invalid one is not a fault of ours, and its error goes there."""

    encoder: Any
    doomed: list[Any]
    then: Callable[[], None] | None
    refusals: list[Exception] | None


class Queue:
    """Commands collect in one encoder until it is submitted. Their recorder must hold the `LOCK`.

    Submissions are numbered from 1. Each is first sent to the driver, and then finishes.
    """

    def __init__(self) -> None:
        self.connection = connection()
        self.submissions = self._sent = self._finished = 0
        self.work = 0  # that is recorded and not submitted, as a `Dispatch` counts it
        self.doomed: list[Any] = []  # buffers to destroy once no unsent command can name them
        self._device, self._encoder, self._pass = self.connection.device, None, None
        self._is_due = False  # whether the encoder has the end of a call
        self._wanted = 0  # the latest submission whose end was asked about
        self._unsent: collections.deque[_Submission] = collections.deque()
        self._alarm: SimpleQueue[None] = SimpleQueue()
        self._progress = threading.Condition()
        self.connection.after_loss = self._notify
        threading.Thread(target=self._serve, name="functrace-wgpu", daemon=True).start()
        atexit.register(self._drain)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._abandon)

    def _abandon(self) -> None:
        """With nothing begun, every use starts by checking the connection."""
        self._encoder = self._pass = None

    def encoder(self) -> Any:
        """For a copy."""
        if self._pass is not None:
            ended, self._pass = self._pass, None
            lib.wgpuComputePassEncoderEnd(ended)
            lib.wgpuComputePassEncoderRelease(ended)
        elif self._encoder is None:
            self.connection.check()
            self._encoder = lib.wgpuDeviceCreateCommandEncoder(self._device, NULL)
        return self._encoder

    def compute_pass(self) -> Any:
        """For a dispatch."""
        if self._pass is None:
            self._pass = lib.wgpuCommandEncoderBeginComputePass(self.encoder(), NULL)
        return self._pass

    def submit(
        self, then: Callable[[], None] | None = None, refusals: list[Exception] | None = None
    ) -> int:
        """Start what has been recorded. Returns the number of the latest submission."""
        self.connection.check()
        if self._encoder is not None or self.doomed:
            if self.submissions - self._finished >= _MAX_AHEAD:
                self.wait_for(self.submissions - _MAX_AHEAD // 2)
            doomed = [self.doomed.pop() for _ in range(len(self.doomed))]
            submission = _Submission(self.encoder(), doomed, then, refusals)
            # No call comes between these, so neither can an interrupt.
            self._encoder, self._is_due, self.work = None, False, 0
            self.submissions += 1
            self._unsent += (submission,)
            self._alarm.put(None)
        return self.submissions

    def submit_soon(self) -> None:
        """The same, though later commands may join these while the device is busy."""
        self.connection.check()
        self._is_due = self._encoder is not None  # first, as our thread may be about to sleep
        if self.submissions - self._finished < _IN_HAND:
            self.submit()

    def submit_now(self) -> None:
        """Also see it sent if the device needs it, as busy Python code would starve our thread."""
        number = self.submit()
        self._wait(lambda: self._sent >= number or self._sent - self._finished >= _IN_HAND, _MOMENT)

    def submit_foreign(self) -> None:
        """For commands that wgpu may refuse, which raises a `WgpuError`."""
        refusals: list[Exception] = []
        number = self.submit(refusals=refusals)
        self._wait(lambda: self._sent >= number)
        if refusals:
            raise refusals[0]

    def _wait(self, has_happened: Callable[[], bool], seconds: float | None = None) -> None:
        self.connection.check()
        if not has_happened():
            if sys.is_finalizing():
                raise DeviceError("wgpu cannot be used while Python exits.")
            with self._progress:
                self._progress.wait_for(lambda: has_happened() or self.connection.lost, seconds)
            self.connection.check()

    def wait_for(self, submission: int, seconds: float | None = None) -> bool:
        """Returns whether it has finished."""
        self.connection.check()
        if submission > self._finished:
            with self._progress:
                self._wanted = max(self._wanted, submission)
            self._alarm.put(None)
            self._wait(lambda: self._finished >= submission, seconds)
        return self._finished >= submission

    def synchronize(self) -> None:
        with LOCK:
            latest = self.submit()
        self.wait_for(latest)

    def marker(self) -> Callable[[], bool]:
        """A test of whether all that is queued now has finished."""
        with LOCK:
            number = self.submissions + (self._encoder is not None)

        def has_finished() -> bool:
            if number > self.submissions:
                with LOCK:
                    self.submit()
            return self.wait_for(number, _MOMENT if number > self._wanted else _MOMENT / 100)

        return has_finished

    def _serve(self) -> None:
        """The queue's own thread."""
        running: collections.deque[int] = collections.deque()  # wgpu's numbers of submissions
        try:
            stop_instead_of_aborting(functools.partial(self.connection.lose, _ABORTED))
            while True:
                if self._unsent:
                    running.append(self._send(self._unsent.popleft()))
                    self._sent += 1
                elif len(running) >= _IN_HAND or running and self._wanted > self._finished:
                    index = ffi.new("WGPUSubmissionIndex*", running.popleft())
                    lib.wgpuDevicePoll(self._device, True, index)
                    self.connection.check_afresh()  # a loss takes the mapped buffers with it
                    self._finished += 1
                else:
                    self._fetch_work()
                    continue
                self._notify()
        except Exception as error:  # what has been queued since can never have its results
            self.connection.lose(str(error))

    def _fetch_work(self) -> None:
        if not self._is_due:
            self._alarm.get()
        elif LOCK.acquire(timeout=_MOMENT):  # its holder may be waiting for this thread
            try:
                if self._is_due and not self._unsent:
                    self.submit()
            finally:
                LOCK.release()

    def _send(self, submission: _Submission) -> int:
        commands, count = lib.wgpuCommandEncoderFinish(submission.encoder, NULL), 1
        try:
            self.connection.check()
        except WgpuError as error:
            if submission.refusals is None:
                raise
            submission.refusals.append(error)
            count = 0
        index = lib.wgpuQueueSubmitForIndex(self.connection.queue, count, [commands])
        lib.wgpuCommandBufferRelease(commands)
        lib.wgpuCommandEncoderRelease(submission.encoder)
        for buffer in submission.doomed:
            lib.wgpuBufferDestroy(buffer)
        if submission.then:
            submission.then()
        return index

    def _notify(self) -> None:
        with self._progress:
            self._progress.notify_all()

    def _drain(self) -> None:
        """A software driver's threads must not be running a shader when it is unloaded."""
        with contextlib.suppress(DeviceError):
            self.synchronize()


@functools.cache
def _made() -> Queue:
    return Queue()


def queue() -> Queue:
    with LOCK:
        return _made()
