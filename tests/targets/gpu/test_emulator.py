"""The emulator is only proof if it can fail. Each test plants a fault in the real kernels' PTX."""

import re

import jax
import numpy as np
import pytest

from tests.support import cases, ptx
from tests.support.emulation import emulated_gpu

pytestmark = pytest.mark.gpu


def conform(kernel=None, pattern=None, replacement=None):
    def edit(source):
        if f".entry mamba_scan_{kernel}" not in source:
            return source
        edited, count = re.subn(pattern, replacement, source)
        assert count, "nothing was planted"
        return edited

    with jax.default_device(jax.devices("cpu")[0]), emulated_gpu(edit):
        arrays = cases.draw((2, 129, 64, 16), ("d", "initial_state"))
        cases.assert_conforms(arrays, implementation="triton")


@pytest.mark.slow
def test_the_kernels_pass_untouched():
    conform()


def test_a_wrong_carry_between_segments():
    with pytest.raises(AssertionError, match=r"^(da|y): \d"):
        # Every segment's decay is marked as a restart.
        conform(
            "summary",
            r"ex2\.approx\.ftz\.f32\s+(%\w+), %\w+;(?![\s\S]*\bbra\b)",
            r"mov.b32 \1, 0fBF800000;",
        )


@pytest.mark.parametrize("access", ["ld", "st"])
def test_an_unmasked_tail(access):
    with pytest.raises(Exception, match=r"access outside|two programs write"):
        conform("forward", rf"@%p\d+ ({access}\.global)", r"\1")


def test_a_removed_barrier():
    with pytest.raises(Exception, match="race: a"):
        conform("backward", r"(bar|barrier)\.sync\s[^;]*;", "")


def test_two_programs_that_write_one_address():
    with pytest.raises(Exception, match="two programs write one address"):
        conform("forward", "%ctaid.x", "0")


def exchange(partner, first_barrier, second_barrier):
    """In two warps, each thread takes its `partner`'s number, and then reuses its own place."""
    source = f"""
    .visible .entry exchange(.param .u64 exchange_param_0) {{
        mov.u32 %r1, %tid.x;
        shl.b32 %r2, %r1, 2;
        xor.b32 %r3, %r2, {4 * partner};
        st.shared.b32 [%r2], %r1;
        {first_barrier}
        ld.shared.b32 %r4, [%r3];
        {second_barrier}
        st.shared.b32 [%r2], %r4;
        ld.param.b64 %rd1, [exchange_param_0];
        mad.wide.u32 %rd2, %r1, 4, %rd1;
        st.global.b32 [%rd2], %r4;
        ret;
    }}"""
    taken = np.zeros(64, np.int32)
    ptx.run(source, 256, 1, 2, ["taken"], {}, {"taken": taken})
    return taken


WARP, PROGRAM = "bar.warp.sync -1;", "bar.sync 0;"


@pytest.mark.parametrize(("partner", "barrier"), [(0, ""), (1, WARP), (1, PROGRAM), (32, PROGRAM)])
def test_a_barrier_orders_the_threads_that_wait_at_it(partner, barrier):
    np.testing.assert_array_equal(exchange(partner, barrier, barrier), np.arange(64) ^ partner)


@pytest.mark.parametrize(
    ("partner", "barriers", "fault"),
    [
        (1, ("", WARP), "a lane reads"),
        (1, (WARP, ""), "a lane writes"),
        (32, (WARP, PROGRAM), "a warp reads"),
        (32, (PROGRAM, WARP), "a warp writes"),
    ],
)
def test_a_race(partner, barriers, fault):
    with pytest.raises(ptx.Fault, match=f"race: {fault}"):
        exchange(partner, *barriers)
