"""Copies between the host and the GPU, beside CuPy's, and what each kind of argument costs."""

import cupy
import numpy as np

import functrace as ft
from functrace.testing import benchmark

SECONDS = 0.1


def upload_with_cupy(values):
    cupy.asarray(values)
    cupy.cuda.Stream.null.synchronize()


def main():
    print(ft.devices("cuda")[0].device_kind)
    print("| GB/s | `device_put` | `cupy.asarray` | `device_get` | `cupy.asnumpy` |")
    print("|---:|---:|---:|---:|---:|")
    for mebibytes in 1, 16, 128:
        values = np.ones(mebibytes << 18, np.float32)
        x = ft.device_put(values, "cuda")
        copies = [ft.device_put, upload_with_cupy, ft.device_get, cupy.asnumpy]
        pairs = zip(copies, [values, values, x, cupy.asarray(x)])
        rates = [values.nbytes / benchmark(*pair, seconds=SECONDS).median / 1e9 for pair in pairs]
        print(f"| {mebibytes} MiB |", " | ".join(f"{rate:.1f}" for rate in rates), "|")
    multiply, x = ft.jit(lambda x, y: x * y), ft.device_put(np.ones(64, np.float32), "cuda")
    for name, y in {"device array": x, "Python float": 0.5, "NumPy array": np.array(x)}.items():
        print(f"a jitted call with a {name}: {benchmark(multiply, x, y, seconds=SECONDS)}")


if __name__ == "__main__":
    main()
