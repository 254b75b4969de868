"""The emulator is only proof if it can fail. Each test plants a fault in the real kernels' PTX."""

import re

import jax
import pytest

from tests.support import cases
from tests.support.emulation import emulated_gpu

pytestmark = pytest.mark.gpu


def conform(kernel=None, pattern=None, replacement=None):
    def edit(ptx):
        if f".entry mamba_scan_{kernel}" not in ptx:
            return ptx
        edited, count = re.subn(pattern, replacement, ptx)
        assert count, "nothing was planted"
        return edited

    with jax.default_device(jax.devices("cpu")[0]), emulated_gpu(edit):
        arrays = cases.draw((2, 129, 64, 16), ("d", "initial_state"))
        cases.assert_conforms(arrays, implementation="triton")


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
    with pytest.raises(Exception, match="race: a warp"):
        conform("backward", r"(bar|barrier)\.sync\s[^;]*;", "")


def test_two_programs_that_write_one_address():
    with pytest.raises(Exception, match="two programs write one address"):
        conform("forward", "%ctaid.x", "0")
