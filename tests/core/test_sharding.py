"""Each device scans its own shard: values, the kernels' shapes, and the collectives."""

import contextlib
import functools
import socket

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

from mamba_scan import compute_mamba_scan, mamba_step
from tests.support import cases, machines, programs
from tests.support.emulation import offline_gpu
from tests.support.transforms import (
    ARGUMENTS,
    assert_close,
    grad,
    jvp,
    layers,
    per_example,
    scan_by,
)

pytestmark = pytest.mark.usefixtures("on_cpu")

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
WIDE, WEIGHT = P("rows", None, "channels"), P(None, "channels")
SPECS = (WIDE, WEIGHT, P("rows"), P("rows"), WIDE, P("channels"))
SHARD = (2, 35, 4)
MODES = {
    "auto": {"kinds": (AUTO, AUTO)},
    "explicit": {"kinds": (EXPLICIT, EXPLICIT)},
    "manual": {"kinds": (AUTO, AUTO), "manual": True},
    "manual, unchecked": {"kinds": (AUTO, AUTO), "manual": True, "check_vma": False},
    "auto, no current mesh": {"kinds": (AUTO, AUTO), "current": False},
    "explicit, no current mesh": {"kinds": (EXPLICIT, EXPLICIT), "current": False},
}
TRANSFORMS = {
    "grad": grad,
    "checkpointed layers": lambda f: grad(layers(jax.checkpoint(f))),
    "per-example": lambda f: grad(per_example(f)),
    "hvp": lambda f: jvp(grad(f)),
}


def make_mesh(kinds, shape=(2, 2)):
    return jax.make_mesh(shape, ("rows", "channels"), kinds, devices=jax.devices("cpu"))


def place(mesh, values, specs):
    return jax.tree.map(lambda v, spec: jax.device_put(v, NamedSharding(mesh, spec)), values, specs)


@functools.cache
def unsharded(name):
    return jax.jit(TRANSFORMS[name](scan_by("reference")))(*ARGUMENTS)


@contextlib.contextmanager
def sharded(kinds, manual=False, check_vma=True, current=True, specs=SPECS, f=compute_mamba_scan):
    mesh = make_mesh(kinds)
    if manual:
        f = jax.shard_map(f, mesh=mesh, in_specs=specs, out_specs=specs[0], check_vma=check_vma)
    with jax.set_mesh(mesh) if current else contextlib.nullcontext():
        yield f, place(mesh, ARGUMENTS, specs)


def check(name, **mode):
    with sharded(**mode) as (f, arguments):
        program = jax.jit(TRANSFORMS[name](f)).lower(*arguments).compile()
        got = program(*arguments)
    assert_close(got, unsharded(name))
    return program


@pytest.mark.parametrize(
    ("mode", "name"),
    [(mode, "grad") for mode in MODES]
    + [(mode, "checkpointed layers") for mode in ("auto", "explicit", "manual")]
    + [(mode, "per-example") for mode in ("auto", "explicit")],
)
def test_kernels_run_on_shards_and_nothing_is_gathered(mode, name):
    program = check(name, **MODES[mode])
    assert set(programs.kernels(program)) == {"forward", "backward"}
    assert programs.kernel_inputs(program) == {SHARD}
    assert programs.collectives(program) == {"all-reduce"}


def test_a_gradient_of_one_chunk_on_an_explicit_mesh():
    arguments = tuple(cases.draw((4, 5, 8, 3)).values())
    gradient = jax.jit(jax.grad(lambda *v: compute_mamba_scan(*v).sum(), range(6)))
    with jax.set_mesh(mesh := make_mesh((EXPLICIT, EXPLICIT))):
        got = gradient(*place(mesh, arguments, SPECS))
    assert_close(got, gradient(*arguments))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["auto", "explicit", "manual"])
def test_second_derivatives(mode):
    assert programs.collectives(check("hvp", **MODES[mode])) == {"all-reduce"}


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["auto", "explicit", "manual"])
@pytest.mark.parametrize("name", ["xla", "reference"])
def test_back_ends_without_kernels(mode, name):
    assert programs.collectives(check("grad", **MODES[mode], f=scan_by(name))) == {"all-reduce"}


@pytest.mark.parametrize(
    ("kinds", "specs"),
    [
        ((AUTO, AUTO), (P("rows", "channels"), P(), P(), P(), P(), P())),
        ((EXPLICIT, EXPLICIT), (P("rows", "channels"), P(), P(), P(), P(), P())),
        ((EXPLICIT, EXPLICIT), (WIDE, P(), P(), P(), P(), P())),
        ((EXPLICIT, EXPLICIT), (P(), *SPECS[1:])),
        ((EXPLICIT, AUTO), SPECS),
    ],
    ids=["auto length", "explicit length", "x alone", "all but x", "mixed mesh"],
)
def test_awkward_layouts_are_still_right(kinds, specs):
    mesh, arguments = make_mesh(kinds), tuple(cases.draw((4, 36, 8, 3)).values())
    with jax.set_mesh(mesh):
        got = jax.jit(grad(compute_mamba_scan))(*place(mesh, arguments, specs))
    assert_close(got, jax.jit(grad(compute_mamba_scan))(*arguments))


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=lambda kind: kind.name)
def test_a_shard_map_over_some_axes_only(kind):
    mesh, rows = make_mesh((kind, kind)), P("rows")
    specs = (rows, P(), rows, rows, rows, P())
    f = jax.shard_map(
        compute_mamba_scan, mesh=mesh, in_specs=specs, out_specs=rows, axis_names={"rows"}
    )
    with jax.set_mesh(mesh):
        arguments = place(mesh, ARGUMENTS, SPECS)
        program = jax.jit(grad(f)).lower(*arguments).compile()
    assert_close(program(*arguments), unsharded("grad"))
    assert programs.kernel_inputs(program) == {SHARD if kind == EXPLICIT else (2, 35, 8)}


def specs_of(arrays, rows, time, channels):
    per_step = dict.fromkeys(("b", "c", "mask", "segment_ids"), P(rows, time))
    wide = dict.fromkeys(("x", "delta", "z"), P(rows, time, channels))
    rest = {"a": P(None, channels), "initial_state": P(rows, None, channels)}
    return {name: (per_step | wide | rest).get(name, P(channels)) for name in arrays}


def with_gradients(scan):
    def run(arrays, dy, dfinal):
        moving = {name: v for name, v in arrays.items() if v.dtype == np.float32}
        (y, state), pull_back = jax.vjp(lambda v: scan(arrays | v), moving)
        gradients = {"d" + name: g for name, g in pull_back((dy, dfinal))[0].items()}
        return {"y": y, "final_state": state} | gradients

    return jax.jit(run)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=lambda kind: kind.name)
@pytest.mark.parametrize(
    ("groups", "shards"),
    [
        ((4, 3), 2),
        pytest.param((4, 1), 4, marks=pytest.mark.slow),
        pytest.param((2, 3), 4, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_channel_shards_respect_groups_with_every_option(kind, groups, shards):
    arrays = cases.draw((2, 35, 24, 3), cases.EVERYTHING, groups=groups, softplus=True)
    mesh, options = (
        make_mesh((kind, kind), (4 // shards, shards)),
        {"delta_softplus": True, "reverse": True},
    )
    specs = (specs_of(arrays, "rows", None, "channels"), WIDE, WIDE)
    if groups[0] == 4:
        specs[0]["b"] = WIDE
    arguments = place(mesh, (arrays, *cases.cotangents(arrays)), specs)
    run = with_gradients(lambda v: compute_mamba_scan(**v, **options, return_final_state=True))
    with jax.set_mesh(mesh):
        program = run.lower(*arguments).compile()
    cases.assert_accurate(program(*arguments), cases.expected(arrays, **options))
    assert programs.kernel_inputs(program) == {(shards // 2, 35, 24 // shards)}
    assert programs.collectives(program) == {"all-reduce"}


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=lambda kind: kind.name)
def test_a_step(kind):
    arrays, state = cases.at(cases.draw((4, 1, 8, 3)), 0), np.ones((4, 3, 8), "float32")
    flat = P("rows", "channels")
    specs = dict(
        zip(arrays, (flat, WEIGHT, P("rows"), P("rows"), flat, P("channels")), strict=True)
    )
    arguments = place(make_mesh((kind, kind)), (state, arrays), (WIDE, specs))
    program = jax.jit(lambda state, v: mamba_step(state, **v)).lower(*arguments).compile()
    assert_close(program(*arguments), mamba_step(state, **arrays))
    assert (programs.kernel_inputs(program), programs.collectives(program)) == ({(2, 1, 4)}, set())


@pytest.mark.gpu
@machines.needs_cuda_lowering
@pytest.mark.parametrize("mode", ["explicit", "manual"])
def test_shards_lower_to_the_gpu_kernels(mode):
    with offline_gpu(90), sharded(**MODES[mode]) as (f, arguments):
        lowered = programs.lower_for_cuda(grad(f), *arguments)
    assert set(programs.gpu_kernels(lowered)) - {"summary"} == {"forward", "backward"}
    assert "all_gather" not in lowered.as_text()
    assert "tensor<2x1x35x4xf32>" in lowered.as_text()


def split_in_time(arrays, check_vma=True, **options):
    """The scan with L over the four devices, and its arguments."""
    mesh = jax.make_mesh((4,), ("time",), (AUTO,), devices=jax.devices("cpu"))
    specs = specs_of(arrays, None, "time", None)
    scan = jax.shard_map(
        lambda v: compute_mamba_scan(**v, **options, sequence_axis="time", return_final_state=True),
        mesh=mesh,
        in_specs=(specs,),
        out_specs=(specs["x"], P()),
        check_vma=check_vma,
    )
    arguments = place(mesh, (arrays, *cases.cotangents(arrays)), (specs, specs["x"], P()))
    return with_gradients(scan), arguments


@pytest.mark.parametrize(
    ("reverse", "check_vma"), [(False, True), pytest.param(True, False, marks=pytest.mark.slow)]
)
def test_a_sequence_split_across_devices(reverse, check_vma):
    arrays = cases.draw((4, 160, 12, 3), cases.EVERYTHING, groups=(2, 3), softplus=True)
    ids, mask = arrays["segment_ids"], arrays["mask"]
    ids[0] = 7  # one document over every shard
    ids[1], mask[1] = np.arange(160) // 40, True  # documents that end exactly at the edges
    ids[2], mask[2, 40:120] = np.arange(160) // 40 % 3, False  # one that spans two masked shards
    arrays["initial_state"][0] = 0  # whose gradient is not zero for that
    options = {"delta_softplus": True, "reverse": reverse}
    run, arguments = split_in_time(arrays, check_vma, **options)
    program = run.lower(*arguments).compile()
    cases.assert_accurate(program(*arguments), cases.expected(arrays, **options))
    assert programs.kernel_inputs(program) == {(4, 40, 12)}
    assert programs.largest_exchange(program) <= 4 * arrays["initial_state"].size


def test_a_sequence_split_over_an_axis_of_vmap_runs_the_kernels_on_all_parts_at_once():
    arrays = cases.draw((2, 160, 12, 3), cases.EVERYTHING)
    axes = {name: 1 if name in cases.PER_STEP else None for name in arrays}

    def in_parts(arrays):
        split = {
            name: v if axes[name] is None else v.reshape(2, 4, 40, *v.shape[2:])
            for name, v in arrays.items()
        }
        y, state = jax.vmap(
            lambda v: compute_mamba_scan(**v, sequence_axis="parts", return_final_state=True),
            in_axes=(axes,),
            out_axes=(1, None),
            axis_name="parts",
        )(split)
        return y.reshape(2, 160, 12), state

    arguments = arrays, *cases.cotangents(arrays)
    program = jax.jit(with_gradients(in_parts)).lower(*arguments).compile()
    assert programs.kernel_inputs(program) == {(8, 40, 12)}
    cases.assert_accurate(program(*arguments), cases.expected(arrays))


def test_a_split_sequence_keeps_zero_states_zero_and_nans_in_their_document():
    arrays = cases.draw((2, 160, 4, 1), ("segment_ids",))
    arrays["a"][:], arrays["delta"][:], arrays["x"][:, :-1] = 3, 1, 0
    arrays["segment_ids"][:] = np.arange(160) >= 50
    arrays["x"][1, 10] = arrays["delta"][1, 45] = np.nan
    run, arguments = split_in_time(arrays)
    got = run(*arguments)["y"][:, 50:]
    np.testing.assert_allclose(got, compute_mamba_scan(**arrays)[:, 50:], 1e-6, equal_nan=False)


@pytest.mark.slow
@pytest.mark.gpu
@machines.needs_cuda_lowering
def test_a_split_sequence_lowers_to_the_gpu_kernels():
    run, arguments = split_in_time(cases.draw((2, 12, 8, 3), ()))
    with offline_gpu(90):
        launched = programs.gpu_kernels(programs.lower_for_cuda(run, *arguments))
    assert launched == ["backward", "backward", "forward", "forward"]


@pytest.mark.slow
def test_two_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    workers = [machines.start("-m", "tests.support.distributed", port, rank) for rank in range(2)]
    try:
        for worker in workers:
            assert machines.finish(worker).endswith("backward forward all-reduce")
    finally:
        for worker in workers:
            worker.kill()
