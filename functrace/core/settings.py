"""Settings: process-wide values, their environment variables, and per-thread overrides."""

import contextlib
import itertools
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from functrace.core.resources import usable_cores

# JAX's names for a product's types, each with the precision that is at least as accurate.
DOT_ALGORITHMS = {
    **{f"ANY_F8_ANY_F8_{x}": "tensorfloat32" for x in ("F32", "F32_FAST_ACCUM", "ANY")},
    **dict.fromkeys(["F16_F16_F16", "F16_F16_F32", "TF32_TF32_F32"], "tensorfloat32"),
    **dict.fromkeys(["BF16_BF16_BF16", "BF16_BF16_F32"], "tensorfloat32"),
    **{f"BF16_BF16_F32_X{passes}": "float32" for passes in (3, 6, 9)},
    **dict.fromkeys(["TF32_TF32_F32_X3", "F32_F32_F32"], "float32"),
}
_PRECISIONS = {
    **dict.fromkeys(["float32", "highest"], "float32"),
    **dict.fromkeys(["tensorfloat32", "high", "bfloat16_3x"], "tensorfloat32"),
    **dict.fromkeys(["bfloat16", "fastest"], "tensorfloat32"),
    "default": None,
    **{name.lower(): precision for name, precision in DOT_ALGORITHMS.items()},
}
# Where each device is defined, as "module:name", in order of preference.
DEVICES = {
    "cuda": "functrace.kernels.backends.cuda.device:CUDA",
    "wgpu": "functrace.kernels.backends.wgpu.device:WGPU",
    "cpu": "functrace.core.devices:CPU",
}
_WAYS_TO_FILTER = "tracebackhide", "remove_frames", "quiet_remove_frames"  # here, all are "auto"
DEVICE_ALIASES = {"gpu": "cuda", **dict.fromkeys(["vulkan", "metal", "METAL"], "wgpu")}
_GENERATORS = "threefry2x32", "threefry4x32", "philox2x32", "philox4x32", "rbg", "unsafe_rbg"
_OTHER_PLATFORMS = ("tpu", "rocm", "metal", "METAL")  # a list written for JAX may have them


def _flag(value: Any) -> bool:
    spelling = str(value).strip().lower()
    if spelling not in ("true", "1", "yes", "on", "false", "0", "no", "off"):
        raise ValueError("expected True or False")
    return spelling in ("true", "1", "yes", "on")


def _one_of(*choices: str | None) -> Callable[[Any], str | None]:
    def parse(value: Any) -> str | None:
        if value not in choices:
            raise ValueError(f"expected one of {', '.join(map(repr, choices))}")
        return value

    return parse


def _device(value: Any) -> str | None:
    """A name, or a list of them in order of preference. None is a GPU if usable, else the CPU."""
    listed = [name.strip() for name in value.split(",")] if isinstance(value, str) else [value]
    ours = [name for name in listed if name and name not in _OTHER_PLATFORMS] or listed[:1]
    known = _one_of(None, *sorted(DEVICES))
    first, *others = (known(DEVICE_ALIASES.get(name, name) or None) for name in ours)
    return None if first != "cpu" and "cpu" in others else first


def _count(value: Any) -> int:
    if not str(value).strip().isdigit() or int(value) < 1:
        raise ValueError("expected a whole number, at least 1")
    return int(value)


def _device_count(value: Any) -> int:
    """-1 leaves it to XLA_FLAGS."""
    return -1 if str(value).strip() == "-1" else _count(value)


def _position(value: Any) -> int:
    if not str(value).strip().isdigit():
        raise ValueError("expected a whole number, at least 0")
    return int(value)


def _folder(value: Any) -> str | None:
    return os.path.expanduser(os.fspath(value)) if value else None


def parse_precision(value: Any) -> str | None:
    """Reduce every spelling of a product's precision to "float32", "tensorfloat32" or None."""
    if value is None:
        return None
    return _PRECISIONS[_one_of(*_PRECISIONS)(str(getattr(value, "name", value)).lower()) or ""]


def _default_cache_dir() -> str:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(home, "functrace")


@dataclass(frozen=True)
class Setting:
    default: Any
    parse: Callable[[Any], Any]


_guard_level = _one_of("allow", "log", "disallow", "log_explicit", "disallow_explicit")
_GUARDS = tuple(
    f"transfer_guard_{way}" for way in ("host_to_device", "device_to_host", "device_to_device")
)
SETTINGS = {
    "device": Setting(None, _device),
    "device_index": Setting(0, _position),
    "cpu_code": Setting("simd", _one_of("simd", "numba")),
    "num_threads": Setting(usable_cores(), _count),
    "num_cpu_devices": Setting(-1, _device_count),
    "cache_dir": Setting(_default_cache_dir(), _folder),
    "enable_compilation_cache": Setting(True, _flag),
    "enable_x64": Setting(False, _flag),
    "explicit_x64_dtypes": Setting("allow", _one_of("allow", "warn", "error")),
    "default_matmul_precision": Setting(None, parse_precision),
    "deterministic": Setting(False, _flag),
    "autotune": Setting(False, _flag),
    "cudnn": Setting(None, lambda value: None if value is None else _flag(value)),
    "debug_nans": Setting(False, _flag),
    "debug_infs": Setting(False, _flag),
    "check_tracer_leaks": Setting(False, _flag),
    **dict.fromkeys(_GUARDS, Setting("allow", _guard_level)),
    "check_indices": Setting(False, _flag),
    "check_static_indices": Setting(True, _flag),
    "warn_recompiles": Setting(True, _flag),
    "warn_key_reuse": Setting(True, _flag),
    "traceback_filtering": Setting("auto", _one_of("auto", "off", *_WAYS_TO_FILTER)),
    "disable_jit": Setting(False, _flag),
    "log_compiles": Setting(False, _flag),
    "explain_cache_misses": Setting(False, _flag),
    "no_tracing": Setting(False, _flag),
    "record_callers": Setting(False, _flag),
    "check_programs": Setting(False, _flag),
    "check_memory": Setting(False, _flag),
    "numpy_rank_promotion": Setting("allow", _one_of("allow", "warn", "raise")),
    "numpy_dtype_promotion": Setting("standard", _one_of("standard", "strict")),
    "default_prng_impl": Setting("threefry2x32", _one_of(*_GENERATORS)),
    "threefry_partitionable": Setting(True, _flag),
    "random_seed_offset": Setting(0, int),
    "enable_custom_prng": Setting(False, _flag),
    "legacy_prng_key": Setting("allow", _one_of("allow", "warn", "error")),
}
# Scripts set these to tune JAX's compiler and its cache. They change no result, and nothing here.
HINTS = {
    "compilation_cache_max_size": -1,
    "cpu_enable_async_dispatch": True,
    "disable_most_optimizations": False,
    "include_full_tracebacks_in_locations": True,
    "persistent_cache_enable_xla_caches": None,
    "persistent_cache_min_compile_time_secs": 1.0,
    "persistent_cache_min_entry_size_bytes": 0,
    "softmax_custom_jvp": False,
    "threefry_gpu_kernel_lowering": False,
    "use_shardy_partitioner": True,
}
# No cache keys on these, or watching for a compilation would cause one.
_UNKEYED = frozenset(["explain_cache_misses", "log_compiles", "no_tracing", *HINTS])
_ALIASES = {
    "compilation_cache_dir": "cache_dir",
    "debug_key_reuse": "warn_key_reuse",
    "enable_checks": "check_programs",
    "platform_name": "device",
    "platforms": "device",
    "x64_enabled": "enable_x64",
}
# Each of these changes several settings at once.
_GROUPS = {"debug_floats": ("debug_nans", "debug_infs"), "transfer_guard": _GUARDS}


def _bare_name(name: str) -> str:
    bare = name.removeprefix("functrace_").removeprefix("jax_")
    return _ALIASES.get(bare, bare)


def _parse(name: str, value: Any) -> dict[str, Any]:
    bare = _bare_name(name)
    if bare in _GROUPS:
        return {member: _parse(member, value)[member] for member in _GROUPS[bare]}
    if bare in HINTS:
        return {bare: value}
    if bare == "default_device":  # a device, the name of a kind, or None
        kind, index = (
            getattr(value, "name", value),
            0 if isinstance(value, str | None) else value.index,
        )
        return _parse("device", kind) | _parse("device_index", index)
    if bare not in SETTINGS:
        raise AttributeError(f"Unknown setting {name!r}. The settings are: {', '.join(SETTINGS)}.")
    try:
        return {bare: SETTINGS[bare].parse(value)}
    except (TypeError, ValueError) as error:
        raise ValueError(f"Bad value {value!r} for the setting {name!r}: {error}.") from None


_UNSET = object()


class Config(threading.local):
    """The settings, as attributes.

    Process-wide values are class attributes and a thread's overrides are instance attributes, so
    that reading a setting costs one attribute lookup.
    """

    # Caches key on these two, which together name the current values of all settings.
    shared_key: str = ""
    thread_key: str = ""

    def __setattr__(self, name: str, value: Any) -> None:
        # It would reach one thread only, unparsed, and no cache would notice.
        raise AttributeError(f"A setting is changed with config.update({name!r}, {value!r}).")

    def __reduce__(self) -> str:
        return "config"

    def update(self, name: str, value: Any) -> None:
        """Set a setting for the whole process. A `functrace_` or `jax_` prefix is optional.

        >>> ft.config.update("numpy_rank_promotion", "raise")
        >>> ft.config.numpy_rank_promotion
        'raise'
        >>> ft.config.update("numpy_rank_promotion", "allow")
        """
        for bare, parsed in _parse(name, value).items():
            setattr(Config, bare, parsed)
        Config.shared_key = repr([getattr(Config, x) for x in SETTINGS if x not in _UNKEYED])

    def update_from_environment(self, prefix: str) -> None:
        """Take each setting from the variable that has its name in capitals after `prefix`."""
        for name in [*_GROUPS, *SETTINGS, *_ALIASES]:
            if (text := os.environ.get(prefix + name.upper())) is not None:
                self.update(name, text)

    def parse_flags_with_absl(self) -> None:
        """Take settings such as `--jax_enable_x64=true` or `--nojax_debug_nans` out of `sys.argv`.

        absl, if it is in use, does not know them as flags, and may read its own from then on.
        """
        for argument in list(itertools.takewhile("--".__ne__, sys.argv)):
            if match := re.fullmatch(r"--(no)?((?:jax|functrace)_\w+)(?:=(.*))?", argument):
                negated, name, value = match.groups()
                if _bare_name(name) in (*SETTINGS, *HINTS, *_GROUPS):
                    self.update(name, not negated if value is None else value)
                    sys.argv.remove(argument)
        if flags := sys.modules.get("absl.flags"):
            flags.FLAGS.mark_as_parsed()

    config_with_absl = parse_flags_with_absl

    @property
    def debug_floats(self) -> bool:
        """Whether results are examined for NaNs or for infinities."""
        return config.debug_nans or config.debug_infs

    @property
    def guards_uploads(self) -> bool:
        """Whether host data is watched as it becomes an array, even on the CPU."""
        return config.transfer_guard_host_to_device != "allow"

    def read(self, name: str) -> Any:
        """The current value of a setting."""
        return getattr(self, name)

    def swap(self, values: dict[str, Any]) -> dict[str, Any]:
        """Give this thread values that traces depend on. Swapping the result back undoes that."""
        own = vars(self)
        before = {name: own.pop(name, _UNSET) for name in values}
        own.update({name: value for name, value in values.items() if value is not _UNSET})
        own.pop("thread_key", None)
        if keyed := sorted(item for item in own.items() if item[0] not in _UNKEYED):
            own["thread_key"] = repr(keyed)
        return before

    @contextlib.contextmanager
    def swapped(self, values: dict[str, Any]) -> Iterator[None]:
        """`swap`, until the end of a `with` block."""
        before = self.swap(values)
        try:
            yield
        finally:
            self.swap(before)

    def override(self, name: str, value: Any) -> contextlib.AbstractContextManager[None]:
        """Change a setting for this thread, until the end of a `with` block."""
        return self.swapped(_parse(name, value))


def _prefixed(bare: str) -> property:
    return property(lambda self: getattr(self, bare))


config: Any = Config()
for _name, _setting in SETTINGS.items():
    setattr(Config, _name, _setting.default)
for _name, _default in HINTS.items():
    setattr(Config, _name, _default)
for _name in [*SETTINGS, *HINTS, *_ALIASES]:
    for _spelling in {_name, f"jax_{_name}", f"functrace_{_name}"} - {*SETTINGS, *HINTS}:
        setattr(Config, _spelling, _prefixed(_bare_name(_name)))
config.update_from_environment("FUNCTRACE_")
