"""Events and measurements that libraries record, for whoever listens. functrace records none."""

from collections.abc import Callable
from typing import Any

__all__ = [
    "clear_event_listeners",
    "record_event",
    "record_event_duration_secs",
    "record_event_time_span",
    "record_scalar",
    "register_event_duration_secs_listener",
    "register_event_listener",
    "register_event_time_span_listener",
    "register_scalar_listener",
    "unregister_event_duration_listener",
    "unregister_event_listener",
    "unregister_event_time_span_listener",
    "unregister_scalar_listener",
]


class _Channel:
    """The listeners to one kind of record."""

    def __init__(self) -> None:
        self.listeners: list[Callable[..., None]] = []

    def register(self, callback: Callable[..., None]) -> None:
        """Call `callback` with the arguments of each record of this kind."""
        self.listeners.append(callback)

    def unregister(self, callback: Callable[..., None]) -> None:
        """Stop calling `callback`."""
        self.listeners.remove(callback)

    def tell(self, *args: Any, **details: Any) -> None:
        for listener in list(self.listeners):
            listener(*args, **details)


_events, _durations, _spans, _scalars = _channels = [_Channel() for _ in range(4)]
register_event_listener = _events.register
unregister_event_listener = _events.unregister
register_event_duration_secs_listener = _durations.register
unregister_event_duration_listener = _durations.unregister
register_event_time_span_listener = _spans.register
unregister_event_time_span_listener = _spans.unregister
register_scalar_listener = _scalars.register
unregister_scalar_listener = _scalars.unregister


def record_event(event: str, **kwargs: Any) -> None:
    """Tell the listeners that `event` happened."""
    _events.tell(event, **kwargs)


def record_event_duration_secs(event: str, duration: float, **kwargs: Any) -> None:
    """Tell the listeners how long `event` took."""
    _durations.tell(event, duration, **kwargs)


def record_event_time_span(event: str, start_time: float, end_time: float, **kwargs: Any) -> None:
    """Tell the listeners when `event` began and ended."""
    _spans.tell(event, start_time, end_time, **kwargs)


def record_scalar(event: str, value: float, **kwargs: Any) -> None:
    """Tell the listeners a measurement."""
    _scalars.tell(event, value, **kwargs)


def clear_event_listeners() -> None:
    """Forget all listeners, of every kind."""
    for channel in _channels:
        channel.listeners.clear()
