"""Write a kernel in CUDA C, give it a CPU twin and a derivative, and train with it.

The kernel is a leaky integrator, y[t] = decay * y[t - 1] + x[t], with one thread for each channel.
Run backwards in time, the same kernel gives its own gradient.
"""

import numpy as np

import functrace as ft
import functrace.numpy as jnp
from functrace.runtime import custom_kernel

SOURCE = r"""
__global__ void integrate(const float* decay, const float* x, int steps, int channels,
                          bool backwards, float* y) {
  const int channel = blockIdx.x * blockDim.x + threadIdx.x;
  float level = 0;
  for (int k = 0; k < steps; k++) {
    const int at = (backwards ? steps - 1 - k : k) * channels + channel;
    y[at] = level = decay[channel] * level + x[at];
  }
}
"""


def on_the_cpu(decay, x, steps, channels, backwards, y):
    level = np.zeros_like(decay)
    for k in range(steps):
        t = steps - 1 - k if backwards else k
        for channel in range(channels):
            y[t, channel] = level[channel] = decay[channel] * level[channel] + x[t, channel]


kernel = custom_kernel(
    SOURCE,
    name="integrate",
    out_shapes=lambda decay, x, *scalars: x,
    launch=lambda decay, *others: decay.size,
    cpu=on_the_cpu,
)


@ft.custom_vjp
def integrate(decay, x):
    return kernel(decay, x, *x.shape, False)


def forward(decay, x):
    y = integrate(decay, x)
    return y, (decay, y)


def backward(saved, cotangent):
    decay, y = saved
    by_x = kernel(decay, cotangent, *y.shape, True)
    return (by_x[1:] * y[:-1]).sum(0), by_x


integrate.defvjp(forward, backward)


def by_scan(decay, x):
    return ft.lax.scan(lambda level, row: (decay * level + row,) * 2, jnp.zeros_like(decay), x)[1]


def main():
    rng = np.random.default_rng(0)
    true_decay = jnp.asarray(rng.uniform(0.2, 0.9, 300), jnp.float32)
    x = jnp.asarray(rng.standard_normal((200, 300)), jnp.float32)
    target, start = by_scan(true_decay, x), jnp.full(300, 0.5)
    gradient_by = lambda f: ft.grad(lambda decay: jnp.mean((f(decay, x) - target) ** 2))

    np.testing.assert_allclose(gradient_by(integrate)(start), gradient_by(by_scan)(start), 0, 1e-6)
    print("The gradient is that of lax.scan.")
    print("These agree:", *ft.testing.assert_backends_agree(integrate, start, x))
    print(f"On {x.device}:", ft.testing.benchmark(ft.jit(integrate), start, x))

    @ft.jit
    def fit(decay):
        optimizer = ft.optim.adam(0.02)

        def step(_, carry):
            updates, state = optimizer.update(gradient_by(integrate)(carry[0]), carry[1])
            return carry[0] + updates, state

        return ft.lax.fori_loop(0, 300, step, (decay, optimizer.init(decay)))[0]

    print(f"largest error of the fitted decays: {abs(fit(start) - true_decay).max():.1e}")


if __name__ == "__main__":
    main()
