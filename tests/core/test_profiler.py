"""The profiler's timeline, and the log of compilations."""

import gzip
import json
import threading
import time

import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax, profiler
from functrace.transforms.staging import name_of


def spans(folder):
    (path,) = folder.glob("plugins/profile/*/perfetto_trace.json.gz")
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    return [event for event in events if event["ph"] == "X"]


def contains(outer, inner):
    return outer["ts"] <= inner["ts"] and inner["ts"] + inner["dur"] <= outer["ts"] + outer["dur"]


def test_a_trace_has_steps_tracing_compilation_and_calls(tmp_path):
    @ft.jit
    def step(x):
        return x + 1

    x, call = jnp.ones(3), type(step).__call__
    with profiler.trace(tmp_path):
        for number in range(2):
            with profiler.StepTraceAnnotation("train", step_num=number):
                x = step(x)
    assert step(x).tolist() == [4, 4, 4] and type(step).__call__ is call
    first, called, traced, compiled, second, again = found = spans(tmp_path)
    assert [span["name"] for span in found] == [
        *["train", "jit(step)", "trace jit of `step`", "compile step"],
        *["train", "jit(step)"],
    ]
    assert all(map(contains, [first, called, called, second], [called, traced, compiled, again]))
    assert second["args"] == {"step_num": "1"}


def test_it_sees_other_threads_and_code_that_was_compiled_before(tmp_path):
    def double(x):
        return 2 * x

    jitted, x = ft.jit(double), jnp.ones(2)
    compiled = jitted.lower(x).compile()
    jitted(x)
    nap = profiler.annotate_function(time.sleep, name="nap", reason="test")
    profiler.start_trace(str(tmp_path))
    thread = threading.Thread(target=nap, args=(0.01,))
    thread.start()
    thread.join()
    jitted(x), compiled(x)
    profiler.stop_trace()
    slept, *calls = spans(tmp_path)
    assert [span["name"] for span in calls] == ["jit(double)"] * 2
    assert slept["name"] == "nap" and slept["dur"] >= 9000 and slept["tid"] != calls[0]["tid"]


def test_an_error_ends_the_trace_and_a_later_one_has_its_own_file(tmp_path):
    with pytest.raises(KeyError), profiler.trace(tmp_path), profiler.TraceAnnotation("failing"):
        raise KeyError
    assert [span["name"] for span in spans(tmp_path)] == ["failing"]
    with profiler.trace(tmp_path), pytest.raises(RuntimeError, match="already"):
        profiler.start_trace(tmp_path)
    assert len(list(tmp_path.rglob("*.gz"))) == 2
    with pytest.raises(RuntimeError, match="not been started"):
        profiler.stop_trace()
    with pytest.raises(NotImplementedError, match="create_perfetto_link"):
        profiler.start_trace(tmp_path, create_perfetto_link=True)


def test_the_log_has_one_short_line_for_a_compilation(caplog):
    def step(weights, batch):
        return batch

    arguments = [jnp.ones(2)] * 50, jnp.ones((4, 3))
    with ft.log_compiles():
        ft.jit(step)(*arguments)
    (line,) = caplog.messages
    assert line.startswith("Compiled step(48 more, float32[2], float32[2], float32[4, 3]) for ")


def test_our_private_functions_go_by_public_names():
    from functrace.experimental.sparse._products import _times_dense

    assert name_of(_times_dense) == "functrace.experimental.sparse"
    assert list(map(name_of, [jnp.sin, lax.add, ft.nn.relu, spans])) == [
        "sin",
        "add",
        "relu",
        "spans",
    ]
    with pytest.raises(ft.errors.TracedValueError, match="vmap of `vectorize`"):
        jnp.vectorize(lambda x: x if x else -x)(jnp.ones(2))
