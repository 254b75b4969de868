"""The scan under JAX's transformations: its values, and which kernels it launches."""

import jax
import numpy as np
import pytest

from mamba_scan import compute_mamba_scan
from tests.support import cases, machines, programs
from tests.support.emulation import offline_gpu
from tests.support.marks import slow_but
from tests.support.transforms import (
    ARGUMENTS,
    assert_close,
    grad,
    grad_grad,
    jvp,
    layers,
    of_a,
    over,
    per_example,
    scan_by,
)

pytestmark = pytest.mark.usefixtures("on_cpu")

FORWARD, BOTH = ["forward"], ["backward", "forward"]
FIRST_ORDER = {
    "jit": (lambda f: f, FORWARD),
    "grad": (grad, BOTH),
    "grad of a alone": (of_a(jax.grad), BOTH),
    "vmap x": (over(0), FORWARD),
    "vmap weights": (over(1, 5), FORWARD),
    "vmap grad": (lambda f: over(2, 4)(grad(f)), BOTH),
    "grad vmap vmap": (lambda f: grad(over(0)(over(1)(f))), BOTH),
    "per-example gradients": (lambda f: per_example(grad(f)), BOTH),
    "checkpoint": (lambda f: grad(jax.checkpoint(f)), [*BOTH, "forward"]),
    "layers": (lambda f: grad(layers(f)), BOTH),
    "checkpointed layers": (lambda f: grad(layers(jax.checkpoint(f))), [*BOTH, "forward"]),
}
HIGHER_ORDER = {
    "jvp": jvp,
    "jacfwd": of_a(jax.jacfwd),
    "linearize": lambda f: lambda *v: jax.linearize(f, *v)[1](*v),
    "hvp": lambda f: jvp(grad(f)),
    "hessian": of_a(jax.hessian),
    "grad grad": grad_grad,
    "grad jvp": lambda f: grad(lambda *v: 0.1 * jvp(f)(*v)[1]),
    "hvp of checkpointed layers": lambda f: jvp(grad(layers(jax.checkpoint(f)))),
}


def check(transform):
    program = jax.jit(transform(compute_mamba_scan)).lower(*ARGUMENTS).compile()
    assert_close(program(*ARGUMENTS), jax.jit(transform(scan_by("reference")))(*ARGUMENTS))
    return program


@pytest.mark.parametrize(
    "name", slow_but(["grad", "grad vmap vmap", "checkpoint", "layers"], FIRST_ORDER)
)
def test_first_order_runs_the_kernels(name):
    transform, kernels = FIRST_ORDER[name]
    program = check(transform)
    # The XLA of JAX 0.10 merges a recomputed forward with the first.
    merged = name == "checkpoint" and jax.__version_info__ < (0, 11)
    assert programs.kernels(program) == (BOTH if merged else kernels)
    assert ("while(" in program.as_text()) == ("layers" in name)


@pytest.mark.gpu
@machines.needs_cuda_lowering
@pytest.mark.parametrize("name", slow_but(["grad", "vmap weights"], FIRST_ORDER))
def test_first_order_lowers_to_the_gpu_kernels(name):
    transform, kernels = FIRST_ORDER[name]
    with offline_gpu(90):
        launched = programs.gpu_kernels(
            programs.lower_for_cuda(transform(compute_mamba_scan), *ARGUMENTS)
        )
    assert set(launched) - {"summary"} == set(kernels)


@pytest.mark.parametrize("name", slow_but(["jvp", "grad grad"], HIGHER_ORDER))
def test_forward_mode_and_higher_orders(name):
    check(HIGHER_ORDER[name])


@pytest.mark.slow
def test_every_option_under_vmap_and_second_derivatives():
    arrays = cases.draw((2, 35, 12, 3), cases.EVERYTHING, groups=(2, 3), softplus=True)
    ids, mask = arrays.pop("segment_ids"), arrays.pop("mask")

    def hvp(implementation):
        def loss(arrays, mask):
            options = {"delta_softplus": True, "reverse": True, "return_final_state": True}
            y, state = scan_by(implementation)(**arrays, segment_ids=ids, mask=mask, **options)
            return (y**2).sum() + (state**2).sum()

        def product(mask):
            return jax.jvp(lambda v: jax.grad(loss)(v, mask), (arrays,), (arrays,))

        return jax.jit(jax.vmap(product))(np.stack([mask, ~mask]))

    assert_close(hvp(None), hvp("reference"))


def test_a_hessian_vector_product_holds_less_than_all_states():
    shape = (1, 2048, 256, 16)
    arguments = cases.draw(shape).values()
    program = jax.jit(jvp(grad(compute_mamba_scan))).lower(*arguments).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * np.prod(shape)


@pytest.mark.parametrize("shape", [(2, 8192, 256, 64), (1, 2048, 256, 16)], ids=str)
@pytest.mark.slow
def test_the_gradient_of_a_gradient_holds_less_than_all_states(shape):
    batch, length, channels, states = shape
    wide, tall = (batch, length, channels), (batch, length, states)
    shapes = wide, (states, channels), tall, tall, wide, (channels,)
    arguments = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    program = jax.jit(grad_grad(compute_mamba_scan)).lower(*arguments).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * np.prod(shape)


def test_eager_calls_compile_once(caplog):
    def call():
        return compute_mamba_scan(*ARGUMENTS), grad(compute_mamba_scan)(*ARGUMENTS)

    jax.clear_caches()
    with jax.log_compiles():
        first = call()
        assert "Compiling" in caplog.text
        caplog.clear()
        assert_close(call(), first)
        assert "Compiling" not in caplog.text


def test_with_jit_disabled():
    want = jax.jit(grad(compute_mamba_scan))(*ARGUMENTS)
    with jax.disable_jit():
        assert_close(grad(compute_mamba_scan)(*ARGUMENTS), want)


def test_donated_inputs():
    x, *rest = ARGUMENTS
    got = jax.jit(compute_mamba_scan, donate_argnums=0)(jax.numpy.array(x), *rest)
    np.testing.assert_array_equal(got, compute_mamba_scan(*ARGUMENTS))


def test_an_export_is_portable_with_symbolic_batch_and_length():
    def run(arrays):
        moving = {name: arrays[name] for name in ("x", "a")}
        return jax.value_and_grad(lambda v: compute_mamba_scan(**arrays | v, reverse=True).sum())(
            moving
        )

    arrays = cases.draw((2, 5, 8, 3), cases.EVERYTHING)
    axes = {name: "b, l, ..." if name in cases.PER_STEP else "..." for name in arrays}
    specs = jax.export.symbolic_args_specs(arrays, axes | {"initial_state": "b, ..."})
    exported = jax.export.export(jax.jit(run), platforms=["cpu", "cuda", "tpu"])(specs)
    assert "@mamba_scan_" not in exported.mlir_module()
    for batch, length in (1, 5), (3, 70):
        arrays = cases.draw((batch, length, 8, 3), cases.EVERYTHING)
        assert_close(exported.call(arrays), jax.jit(run)(arrays))


def test_an_export_with_fixed_sizes_has_no_custom_call():
    exported = jax.export.export(jax.jit(grad(compute_mamba_scan)))(*ARGUMENTS)
    assert "stablehlo.custom_call" not in exported.mlir_module()


@pytest.mark.slow
def test_a_second_process_runs_from_the_compilation_cache(tmp_path):
    source = """
        import jax
        from tests.support.transforms import ARGUMENTS, compute_mamba_scan, grad
        events = []
        jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
        dx = jax.device_get(jax.jit(grad(compute_mamba_scan))(*ARGUMENTS)[0])
        print(dx.sum(), any("cache_hits" in name for name in events))
    """
    cache = {"JAX_COMPILATION_CACHE_DIR": tmp_path, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0}
    first, second = (machines.run_python(source, **cache).split() for _ in range(2))
    assert (first[1], second) == ("False", [first[0], "True"])
