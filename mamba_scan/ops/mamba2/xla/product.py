"""A matrix product in the form that XLA is fast at on a CPU too."""

from jax import Array, lax


def product(spec: str, left: Array, right: Array, precision: str) -> Array:
    """An einsum over any leading batch axes. `jnp.einsum` may swap and transpose its operands."""
    ours, theirs, wanted = spec.replace("->", ",").split(",")
    lead = range(left.ndim - len(ours))
    kept = [axis for axis in ours if axis in theirs and axis in wanted]
    summed = [axis for axis in ours if axis in theirs and axis not in wanted]

    def places(axes: list[str], among: str) -> list[int]:
        return [len(lead) + among.index(axis) for axis in axes]

    numbers = (
        (places(summed, ours), places(summed, theirs)),
        ([*lead, *places(kept, ours)], [*lead, *places(kept, theirs)]),
    )
    # A CPU would fuse what makes an operand into its transposition, and then not vectorise it.
    left, right = lax.platform_dependent(
        (left, right), cpu=lax.optimization_barrier, default=lambda both: both
    )
    made = "".join(kept + [axis for axis in ours + theirs if axis not in kept + summed])
    result = lax.dot_general(left, right, numbers, precision)
    return result.transpose(*lead, *places([*wanted], made))
