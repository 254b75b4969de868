"""What the CPU and GPU kernels have in common."""

import math

from jax import Array

LOG2_E, LN_2 = math.log2(math.e), math.log(2)

LOG1P_OVER_X = (
    0.99999994,
    -0.49999493,
    0.33319098,
    -0.2484298,
    0.19106002,
    -0.13663235,
    0.07822583,
    -0.029505165,
    0.0052326764,
)
"""log(1 + x) / x on [0, 1], lowest power first; minimax, with a relative error of 3e-8.

Softplus needs that for small x, where rounding 1 + x would lose x.
"""


def sum_by_group(partial_sums: Array, groups: int) -> Array:
    """Adds up db or dc over blocks of channels: [B, blocks, L, S] to [B, L, G, S]."""
    batch, blocks, length, states = partial_sums.shape
    by_group = partial_sums.reshape(batch, groups, blocks // groups, length, states)
    return by_group.sum(2).swapaxes(1, 2)
