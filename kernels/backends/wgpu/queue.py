"""The device's one queue: recording commands, submitting them and waiting for them."""

import atexit
import concurrent.futures
import functools
import itertools
import os
import threading
from collections.abc import Callable
from typing import Any

from functrace.core.locks import hold_during_fork
from functrace.kernels.backends.wgpu import probe
from functrace.kernels.backends.wgpu.native import NULL, connection, ffi, lib

_MAX_AHEAD = 64  # submissions; the host runs ahead by at most twice as many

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


class Queue:
    """Commands collect in one encoder until `submit`. Their recorder must hold the `LOCK`."""

    def __init__(self) -> None:
        self.connection = connection()
        self.submissions = 0
        self.work = 0  # that is recorded and not submitted, as a `Dispatch` counts it
        self.doomed: list[Any] = []  # buffers to destroy once no unsubmitted command can name them
        self._device, self._encoder, self._pass = self.connection.device, None, None
        self._latest = self._milestone = 0  # wgpu's numbers of submissions
        self._watched = -1, Notice()  # the latest submission whose end was asked about
        self._sender = concurrent.futures.ThreadPoolExecutor(1, "functrace-wgpu")
        self._sending: concurrent.futures.Future[None] | None = None
        atexit.register(self._drain)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._abandon)

    def _abandon(self) -> None:
        """With nothing begun, every use starts by checking the connection."""
        self._encoder = self._pass = self._sending = None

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

    def _send(self, encoder: Any) -> None:
        commands = lib.wgpuCommandEncoderFinish(encoder, NULL)
        try:
            self.connection.check()
            self._latest = lib.wgpuQueueSubmitForIndex(self.connection.queue, 1, [commands])
        finally:
            lib.wgpuCommandBufferRelease(commands)
            lib.wgpuCommandEncoderRelease(encoder)
        self.submissions += 1
        if not self.submissions % _MAX_AHEAD:
            earlier, self._milestone = self._milestone, self._latest
            self.wait_for(earlier)

    def _catch_up(self) -> None:
        if sending := self._sending:
            concurrent.futures.wait([sending])  # if this is interrupted, the next use waits again
            self._sending = None
            sending.result()

    def submit(self) -> int:
        """Start what has been recorded. Returns the number of the latest submission."""
        self._catch_up()
        if self._encoder is not None:
            encoder, self._encoder, self.work = self.encoder(), None, 0
            self._send(encoder)
        while self.doomed and not probe.is_forked:
            lib.wgpuBufferDestroy(self.doomed.pop())
        return self._latest

    def submit_meanwhile(self) -> None:
        """The same on another thread, while this one records on: wgpu does half its work here."""
        self._catch_up()
        if self._encoder is not None:
            encoder, self._encoder, self.work = self.encoder(), None, 0
            try:
                self._sending = self._sender.submit(self._send, encoder)
            except RuntimeError:  # Python is exiting
                self._send(encoder)

    def wait_for(self, submission: int) -> None:
        self.connection.check()
        if submission:
            lib.wgpuDevicePoll(self._device, True, ffi.new("WGPUSubmissionIndex*", submission))

    def wait_until(self, notice: Notice) -> None:
        """Another thread's poll may have taken the notice, and be about to deliver it."""
        while not self._has_arrived(notice):
            pass

    def synchronize(self) -> None:
        with LOCK:
            latest = self.submit()
        self.wait_for(latest)

    def marker(self) -> Callable[[], bool]:
        """A test of whether all that is queued now has finished."""
        with LOCK:
            self.connection.check()
            if (latest := self.submit()) != self._watched[0]:
                self._watched = latest, Notice()
                request = self._watched[1].request(_ON_DONE)
                lib.wgpuQueueOnSubmittedWorkDone(self.connection.queue, request)
            return functools.partial(self._has_arrived, self._watched[1])

    def _has_arrived(self, notice: Notice) -> bool:
        self.connection.check()
        if notice.status is None:
            lib.wgpuDevicePoll(self._device, False, NULL)
        return notice.status is not None

    def _drain(self) -> None:
        """A software driver's threads must not be running a shader when it is unloaded."""
        if not probe.is_forked:
            lib.wgpuDevicePoll(self._device, True, NULL)


@functools.cache
def _made() -> Queue:
    return Queue()


def queue() -> Queue:
    with LOCK:
        return _made()
