"""The device's one queue: recording commands, submitting them and waiting for them.

A submission costs the host tens of microseconds, so calls that follow each other more closely share
one. A thread of the queue's own submits what is left of such a burst, and the pieces of loops.
"""

import atexit
import collections
import contextlib
import functools
import itertools
import os
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from functrace.core.errors import DeviceError
from functrace.core.locks import hold_during_fork
from functrace.kernels.backends.wgpu import probe
from functrace.kernels.backends.wgpu.aborts import guard
from functrace.kernels.backends.wgpu.native import NULL, WgpuError, connection, ffi, lib

_MAX_AHEAD = 64  # submissions; the host runs ahead by at most twice as many
_MAX_UNSENT = 8  # encoders, beyond which their recorder helps to send them
_BURST, _MAX_DELAY = 2e-4, 1e-3  # seconds after a submission that calls collect, and may then wait
_MAX_GROWTH = 32  # of their work over that submission's, which the device has in hand meanwhile

LOCK = threading.RLock()  # held from the first command that belongs together to the last
hold_during_fork(LOCK)

_awaited: dict[int, "Notice"] = {}
_numbers = itertools.count(1)


class Notice:
    """The outcome of an asynchronous request, which arrives while the device is polled."""

    status: int | None = None

    def request(self, callback: Any) -> dict[str, Any]:
        _awaited[number := next(_numbers)] = self
        mode = lib.WGPUCallbackMode_AllowSpontaneous
        return {"mode": mode, "callback": callback, "userdata1": ffi.cast("void*", number)}


def _notify(status: int, message: Any, number: Any, unused: Any) -> None:
    _awaited.pop(int(ffi.cast("uintptr_t", number))).status = status


ON_MAPPED = ffi.callback("WGPUBufferMapCallback", _notify)
_ON_DONE = ffi.callback("WGPUQueueWorkDoneCallback", _notify)


class _Closed(NamedTuple):
    """An encoder to send. `results` gets its command buffer, and then its submission's number."""

    encoder: Any
    notice: Notice | None
    results: list[Any]


class Queue:
    """Commands collect in one encoder until `submit`. Their recorder must hold the `LOCK`."""

    def __init__(self) -> None:
        self.connection = connection()
        self.submissions = 0
        self.work = 0  # that is recorded and not submitted, as a `Dispatch` counts it
        self.doomed: list[Any] = []  # buffers to destroy once no unsubmitted command can name them
        self._device, self._encoder = self.connection.device, None
        self._passes: list[Any] = []  # the open one, if any
        self._latest = self._milestone = 0  # wgpu's numbers of submissions
        self._notice: Notice | None = None  # of the encoder's end, if that has been asked about
        self._watched = -1, Notice()  # the latest submission whose end was asked about
        self._burst = 0.0, 0  # until when calls may collect, and up to how much work
        self._is_due = self._is_timed = False  # calls have collected; our thread is watching that
        # Each leaves once it has been sent, by the thread that holds `_sending`.
        self._unsent: collections.deque[_Closed] = collections.deque()
        self._sending = threading.Lock()
        self._alarm: SimpleQueue[None] = SimpleQueue()
        threading.Thread(target=self._serve, name="functrace-wgpu", daemon=True).start()
        atexit.register(self._drain)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._abandon)

    def _abandon(self) -> None:
        """With nothing begun, every use starts by checking the connection."""
        self._encoder, self._passes = None, []

    def encoder(self) -> Any:
        """For a copy."""
        if self._passes:
            (ended,), self._passes = self._passes, []
            lib.wgpuComputePassEncoderEnd(ended)
            lib.wgpuComputePassEncoderRelease(ended)
        elif self._encoder is None:
            self.connection.check()
            self._encoder = lib.wgpuDeviceCreateCommandEncoder(self._device, NULL)
        return self._encoder

    def compute_pass(self) -> Any:
        """For a dispatch."""
        if not self._passes:  # an interrupt could come before an assignment, but not within this
            begin = lib.wgpuCommandEncoderBeginComputePass
            self._passes.extend(map(begin, [self.encoder()], [NULL]))
        return self._passes[0]

    def _close(self) -> None:
        self.connection.check()
        if self._encoder is not None:
            closed = _Closed(self.encoder(), self._notice, [])
            self._encoder, self._notice, self._is_due, self.work = None, None, False, 0
            self._unsent += (closed,)  # with no call since, there can have been no interrupt

    def _send(self, closed: _Closed) -> None:
        """If it is interrupted, it can be called again: earlier calls' results depend on it."""
        opened, results = self.connection, closed.results
        if not results:
            results.extend(map(lib.wgpuCommandEncoderFinish, [closed.encoder], [NULL]))
        if len(results) == 1:
            listed = ffi.new("WGPUCommandBuffer*", results[0])
            opened.guarded(lib.wgpuQueueSubmitForIndex, opened.queue, 1, listed, results)
        self._latest = results[1]
        if closed.notice:
            self._watch(closed.notice)

    def _send_all(self, is_foreign: bool = False) -> None:
        with self._sending:
            while self._unsent:
                try:
                    self._send(closed := self._unsent[0])
                except (WgpuError, MemoryError) as error:
                    self._unsent.popleft()
                    if is_foreign:
                        raise
                    self.connection.lose(str(error))  # as arrays now lack their values
                    self.connection.check()
                self._unsent.popleft()
                lib.wgpuCommandBufferRelease(closed.results[0])
                lib.wgpuCommandEncoderRelease(closed.encoder)
                self.submissions += 1
                if not self.submissions % _MAX_AHEAD:
                    earlier, self._milestone = self._milestone, self._latest
                    self.wait_for(earlier)

    def submit(self, is_foreign: bool = False) -> int:
        """Start what has been recorded. Returns the number of the latest submission.

        If it `is_foreign`, wgpu may refuse it, which raises a `WgpuError` and harms nothing else.
        """
        self._close()
        self._send_all(is_foreign)
        self.connection.check()
        while self.doomed:
            lib.wgpuBufferDestroy(self.doomed.pop())
        return self._latest

    def submit_meanwhile(self) -> None:
        """The same on our thread, while this one records on: wgpu does half its work here."""
        if len(self._unsent) > _MAX_UNSENT:
            self.submit()
        else:
            self._close()
            self._alarm.put(None)

    def _submit_without_waiting(self) -> None:
        if self._unsent:
            self.submit_meanwhile()
        else:
            self.submit()

    def begin_long_call(self) -> None:
        """It joins no others, whose results would have to wait for it."""
        if self._is_due or self._notice:
            self._submit_without_waiting()
        self._burst = 0.0, 0

    def end_call(self) -> None:
        """Submit its commands, or leave them a moment for the next calls to join."""
        (until, most), work = self._burst, self.work
        if work <= most and time.perf_counter() < until:
            self.connection.check()
            self._is_due = self._encoder is not None
            if not self._is_timed:
                self._is_timed = True
                self._alarm.put(None)
        else:
            self._submit_without_waiting()
            self._burst = time.perf_counter() + _BURST, _MAX_GROWTH * work

    def _serve(self) -> None:
        """The queue's own thread."""
        try:
            while True:
                with contextlib.suppress(Empty):
                    self._alarm.get(timeout=_MAX_DELAY if self._is_timed else None)
                self._send_all()
                if self._is_timed and time.perf_counter() > self._burst[0]:
                    self._end_burst()
        except Exception as error:
            self.connection.lose(str(error))

    def _end_burst(self) -> None:
        if LOCK.acquire(blocking=False):
            try:
                self._is_timed = False
                if self._is_due:
                    self._close()
            finally:
                LOCK.release()
            self._send_all()

    def wait_for(self, submission: int) -> None:
        self.connection.check()
        if submission:
            index = ffi.new("WGPUSubmissionIndex*", submission)
            self.connection.guarded(lib.wgpuDevicePoll, self._device, True, index)

    def wait_until(self, notice: Notice) -> None:
        """Another thread's poll may have taken the notice, and be about to deliver it."""
        while not self._has_arrived(notice):
            pass

    def synchronize(self) -> None:
        with LOCK:
            latest = self.submit()
        self.wait_for(latest)

    def _watch(self, notice: Notice) -> None:
        self._watched = self._latest, notice
        lib.wgpuQueueOnSubmittedWorkDone(self.connection.queue, notice.request(_ON_DONE))

    def marker(self) -> Callable[[], bool]:
        """A test of whether all that is queued now has finished."""
        with LOCK:
            if self._encoder is not None or self._unsent:
                if self._encoder is None:  # the next one will do, and spares a wait for our thread
                    self.encoder()
                self._notice = notice = self._notice or Notice()
            else:
                if self.submit() != self._watched[0]:
                    self._watch(Notice())
                notice = self._watched[1]
            return functools.partial(self._has_arrived, notice)

    def _has_arrived(self, notice: Notice) -> bool:
        self.connection.check()
        if notice is self._notice:
            with LOCK:
                self.submit()
        if notice.status is None:
            self.connection.guarded(lib.wgpuDevicePoll, self._device, False, NULL)
        return notice.status is not None

    def _drain(self) -> None:
        """A software driver's threads must not be running a shader when it is unloaded."""
        if not probe.is_forked:
            with contextlib.suppress(DeviceError):
                self.synchronize()


@functools.cache
def _made() -> Queue:
    return Queue()


def queue() -> Queue:
    guard()  # it compiles, which must not happen under the lock
    with LOCK:
        return _made()
