"""Groups whose edges fall within 128 lanes, where no block can start, become batch rows instead."""

import jax.numpy as jnp
from jax import Array

from mamba_scan.core.arrays import FLAGS, present, sum_by_group
from mamba_scan.ops.mamba1.operands import Operands
from mamba_scan.targets.tpu import LANES


def to_fold(v: Operands) -> int | None:
    return v.bands if v.bands > 1 and v.x.shape[-1] // v.bands % LANES else None


def fold(value: Array, bands: int) -> Array:
    """[B, ..., bands * width] to [B * bands, ..., width]."""
    batch, *middle, channels = value.shape
    split = value.reshape(batch, *middle, bands, channels // bands)
    return jnp.moveaxis(split, -2, 1).reshape(batch * bands, *middle, channels // bands)


def unfold(value: Array, bands: int) -> Array:
    rows, *middle, width = value.shape
    split = value.reshape(rows // bands, bands, *middle, width)
    return jnp.moveaxis(split, 1, -2).reshape(rows // bands, *middle, bands * width)


def fold_operands(v: Operands, bands: int) -> Operands:
    def folded(name: str, value: Array) -> Array:
        if name in FLAGS:
            return jnp.repeat(value, bands, 0)
        if name in ("b", "c"):
            by_band = jnp.repeat(value, bands // value.shape[2], 2)
            return fold(by_band.reshape(*value.shape[:2], -1), bands)[:, :, None]
        return fold(jnp.broadcast_to(value, (len(v.x), *value.shape[1:])), bands)

    return Operands(**{name: folded(name, value) for name, value in present(v).items()})


def unfold_gradients(dv: Operands, v: Operands, bands: int) -> Operands:
    def unfolded(name: str, value: Array) -> Array:
        if name not in ("b", "c"):
            return unfold(value, bands)
        batch, length, groups, states = getattr(v, name).shape
        return sum_by_group(value.reshape(batch, bands, length, states), groups)

    return Operands(**{name: unfolded(name, value) for name, value in present(dv).items()})
