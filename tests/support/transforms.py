"""JAX's transformations, each as a function from a scan of six arrays to another such function."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from mamba_scan import compute_mamba_scan
from tests.support import cases

ARGUMENTS = tuple(cases.draw((4, 35, 8, 3)).values())


def scan_by(implementation):
    return functools.partial(compute_mamba_scan, implementation=implementation)


def loss(f):
    return lambda *v: jnp.sin(f(*v)).sum()


def grad(f):
    return jax.grad(loss(f), range(6))


def jvp(f):
    return lambda *v: jax.jvp(f, v, v)


def twice(value):
    return jnp.stack([value, 0.5 * value])


def over(*mapped):
    def transform(f):
        axes = [0 if i in mapped else None for i in range(6)]
        return lambda *v: jax.vmap(f, axes)(
            *(twice(w) if i in mapped else w for i, w in enumerate(v))
        )

    return transform


def layers(f):
    def stacked(x, a, *rest):
        return jax.lax.scan(lambda x, a: (jnp.tanh(f(x, a, *rest)), None), x, twice(a))[0]

    return stacked


def per_example(f):
    return jax.vmap(f, (0, None, 0, 0, 0, None))


def grad_grad(f):
    return grad(lambda *v: 0.01 * sum(g.sum() for g in grad(f)(*v)))


def of_a(derivative):
    return lambda f: lambda x, a, *rest: derivative(lambda a: loss(f)(x, a, *rest))(a)


def assert_close(got, want):
    for left, right in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert left.shape == right.shape
        assert cases.error(left, np.asarray(right)) < 1e-4
