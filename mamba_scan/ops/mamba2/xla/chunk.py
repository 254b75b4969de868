"""A few dozen steps of the scan as matrix products, and their gradient.

With u = dt * x, and `between[t, i]` the decay from step i to a later step t of its document:

    y[t]   = sum over i of (c[t] . b[i]) between[t, i] u[i]  +  entering[t] (c[t] . state)
    state' = sum over i of b[i] leaving[i] u[i]              +  across state

In the products, `t` and `i` are steps, `g` bands of heads that share their `b` and `c`, `h` the
heads of a band, `p` channels and `s` states. Nothing is divided by a decay.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from mamba_scan.core.arrays import Arrays, zero_where_masked
from mamba_scan.ops.mamba2.xla.product import product

_GRID = 2.0**10
"""Multiples of one over this add up exactly in float32, over any chunk."""


class Chunk:
    """Takes the arrays that change with time, in the order of the scan."""

    def __init__(self, steps: Arrays, d: Array | None) -> None:
        self.steps, self.d, self.mask = steps, d, steps.get("mask")
        self.bands = math.lcm(steps["b"].shape[-2], steps["c"].shape[-2])
        self.precision = "default" if steps["x"].dtype == jnp.bfloat16 else "highest"
        self._product = partial(product, precision=self.precision)
        self.x, self.dt = self._by_band(self._read("x")), self._by_band(self._read("dt")[..., None])
        self.u = self.dt * self.x
        self.b, self.c = (
            jnp.repeat(self._read(name), self.bands // steps[name].shape[-2], -2) for name in "bc"
        )

        self.causal = jnp.tri(steps["dt"].shape[-2], dtype=bool)
        # Which steps belong to the document that enters the chunk, and to the one that leaves it.
        self.first = self.last = self.whole = None
        if "restarts" in steps:
            documents = jnp.cumsum(steps["restarts"], -1, dtype=jnp.int32)
            self.causal &= documents[..., :, None] == documents[..., None, :]
            self.first, self.last = documents == 0, documents == documents[..., -1:]
            self.whole = self.first[..., -1]
        self._find_decays(self._by_band(self._read("log_decay")[..., None])[..., 0])

    def _find_decays(self, log_decay: Array) -> None:
        """Each is the exponential of a difference of running sums.

        After one steep step, float32 sums would have no bits left for the gentle ones. So steps
        are clipped to where the exponential underflows, and summed in a coarse and a fine part.
        """
        unknown, limit = jnp.isnan(log_decay), 1.2 * math.log(jnp.finfo(log_decay.dtype).max)
        self.u = jnp.where(unknown[..., None], jnp.nan, self.u)
        log_decay = jnp.clip(jnp.where(unknown, 0, log_decay), -limit, limit)
        coarse = jnp.round(log_decay * _GRID) / _GRID
        ones = self.causal.astype(log_decay.dtype)
        coarse, fine = (
            jnp.einsum("...ti,...igh->...ght", ones, part, precision="highest")
            for part in (coarse, log_decay - coarse)
        )

        def by_step(exponent: Array) -> Array:
            return jnp.exp(jnp.moveaxis(exponent, -1, -3))[..., None]

        exponent = _differences(coarse) + _differences(fine)
        self.between = jnp.exp(self._causal(exponent, -jnp.inf))
        self.entering = by_step(coarse + fine)
        leaving = (coarse[..., -1:] - coarse) + (fine[..., -1:] - fine)
        self.leaving = by_step(leaving if self.last is None else self._in_last(leaving))
        self.across = self.entering[..., -1:, :, :, :]

    def advance(self, state: Array) -> Array:
        """The state after the chunk."""
        b, u = zero_where_masked(self.b, self.last), zero_where_masked(self.u, self.last)
        added = self._product("tgs,tghp->sghp", b, _grown(self.leaving, u))
        kept = _grown(self.across, self._by_band(zero_where_masked(state, self.whole)))
        return (kept + added).reshape(state.shape)

    def read_out(self, state: Array) -> Array:
        """`y`, given the state before the chunk."""
        y = self._ungated(self._carried(state))
        if "z" in self.steps:
            y = y * jax.nn.silu(self._read("z"))
        return zero_where_masked(y, self.mask).astype(self.steps["x"].dtype)

    def gradients(self, state: Array, dstate: Array) -> tuple[Array, Arrays]:
        """Of the state before the chunk, and of the operands. `dstate` is of the state after it."""
        found, dy, carried = {}, self._read("grad_y"), self._carried(state)
        if "z" in self.steps:
            gate, pull_back = jax.vjp(jax.nn.silu, self._read("z"))
            (found["z"],), dy = pull_back(dy * self._ungated(carried)), dy * gate
        skipped = 0 if self.d is None else dy * self.d[..., None, :, :]
        h, dh, dy = self._by_band(state), self._by_band(dstate), self._by_band(dy)
        early, late = (partial(zero_where_masked, mask=mask) for mask in (self.first, self.last))
        overlaps, dy_entering = self._overlaps(), early(self.entering * dy)

        stored = late(self.leaving * self._product("tgs,sghp->tghp", self.b, dh))
        du = stored + self._mix(overlaps * self.between, dy, back=True)
        dmixing = self._causal(self._product("tghp,ighp->ghti", dy, self.u) * self.between)
        doverlaps = dmixing.sum(-3, keepdims=True)
        db = late(self._product("sghp,tghp->tgs", dh, self.leaving * self.u))
        db += self._mix(doverlaps, self.c[..., None, :], back=True)[..., 0, :]
        dc = early(self._product("sghp,tghp->tgs", h, dy_entering))
        dc += self._mix(doverlaps, self.b[..., None, :])[..., 0, :]

        kept = zero_where_masked(self.across * dh, self.whole)
        across = zero_where_masked((kept * h).sum((-4, -1)), self.whole)
        ends = early((dy * carried).sum(-1)), late((stored * self.u).sum(-1))
        found |= {
            "x": (du * self.dt).reshape(self.steps["x"].shape) + skipped,
            "b": self._by_group(db, "b"),
            "c": self._by_group(dc, "c"),
            "dt": (du * self.x).sum(-1),
            "log_decay": self._spanning(self._causal(dmixing * overlaps), *ends, across),
        }
        found = {
            name: zero_where_masked(value.reshape(self.steps[name].shape), self.mask)
            for name, value in found.items()
        }
        if self.d is not None:
            found["d"] = (dy * self.x).sum(-4).reshape(*state.shape[:-3], *state.shape[-2:])
        dstate = kept + self._product("tgs,tghp->sghp", early(self.c), dy_entering)
        return dstate.reshape(state.shape), found

    def _spanning(self, inside: Array, entering: Array, leaving: Array, across: Array) -> Array:
        """For each step, the sum over all paths that its decay lies on: that is its gradient.

        Summed directly. The usual difference of running sums cancels most of its digits.
        """
        before = 1 - jnp.tri(inside.shape[-1], dtype=inside.dtype)
        entering, leaving = (jnp.moveaxis(value, -3, -1) for value in (entering, leaving))
        arriving = jnp.matmul(inside, before, precision=self.precision) + entering[..., None]
        left = jnp.matmul(leaving, before, precision="highest")
        total = self._causal(arriving).sum(-2) + across[..., None]
        return jnp.moveaxis(total + (left if self.last is None else self._in_last(left)), -1, -3)

    def _carried(self, state: Array) -> Array:
        """What the state that enters adds to `y`."""
        seen = self._product("tgs,sghp->tghp", self.c, self._by_band(state))
        return _grown(self.entering, zero_where_masked(seen, self.first))

    def _ungated(self, carried: Array) -> Array:
        mixing, silent = self._overlaps() * self.between, ~self.u.any(-1)
        mixing = jnp.where(_as_columns(silent) & ~jnp.isfinite(mixing), 0, mixing)
        y = (carried + self._mix(mixing, self.u)).reshape(self.steps["x"].shape)
        return y if self.d is None else y + self.d[..., None, :, :] * self._read("x")

    def _overlaps(self) -> Array:
        return self._product("tgs,igs->gti", self.c, self.b)[..., None, :, :]

    def _mix(self, pairs: Array, values: Array, back: bool = False) -> Array:
        """Sums `values` over the earlier steps of each step's document, or the later ones.

        A product with zero would let a NaN into other documents. So it is moved from `values` to
        `pairs`, where it can be selected away.
        """
        if self.first is not None:
            sound = jnp.isfinite(values)
            spoiled = _as_columns(~sound.all(-1))
            pairs = jnp.where(spoiled.mT if back else spoiled, jnp.nan, pairs)
            values = jnp.where(sound, values, 0)
        spec = "ghti,tghp->ighp" if back else "ghti,ighp->tghp"
        return self._product(spec, self._causal(pairs), values)

    def _causal(self, pairs: Array, otherwise: float = 0) -> Array:
        return jnp.where(self.causal[..., None, None, :, :], pairs, otherwise)

    def _in_last(self, by_head: Array) -> Array:
        assert self.last is not None
        return jnp.where(self.last[..., None, None, :], by_head, 0)

    def _read(self, name: str) -> Array:
        return zero_where_masked(self.steps[name], self.mask).astype(self.steps["dt"].dtype)

    def _by_band(self, value: Array) -> Array:
        *lead, heads, channels = value.shape
        return value.reshape(*lead, self.bands, heads // self.bands, channels)

    def _by_group(self, by_band: Array, name: str) -> Array:
        *lead, groups, states = self.steps[name].shape
        return by_band.reshape(*lead, groups, self.bands // groups, states).sum(-2)


def _differences(sums: Array) -> Array:
    return sums[..., :, None] - sums[..., None, :]


def _as_columns(by_step: Array) -> Array:
    """[..., i, g, h] as something that broadcasts to [..., g, h, t, i]."""
    return jnp.moveaxis(by_step, -3, -1)[..., None, :]


def _grown(decay: Array, value: Array) -> Array:
    """A chunk's growth can overflow where no step's does; zero must stay zero."""
    return jnp.where(jnp.isinf(decay) & (value == 0), 0, decay * value)
