"""Slots: moving a program's patch from and to the pool, at the edges of sequences.

Few windows hold an edge. So the kernels compile each walk through a window twice, and only the
one for windows with an edge has a branch at each step.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import tensor as Tensor

from mamba_scan.ops.mamba1.gpu.patches import (
    load_patch,
    store_patch,
)
from mamba_scan.ops.mamba1.gpu.program import (
    CHUNK,
    Program,
    span_index,
)

SET_ASIDE = gl.constexpr(-2)
"""In place of an entry that another span may overwrite. A copy of it is in `aside`."""


class Edges(NamedTuple):
    """Where sequences begin in a window, or where they end."""

    entries: Tensor
    """[B, positions]: `loads` or `stores`."""
    bits: Tensor
    """One for each step of the window, set if it names an entry."""
    start: Tensor


@gluon.jit
def any_edge(bits: Tensor, plan: gl.constexpr) -> Tensor:
    """Bits past the window's own belong to later windows."""
    return bits << (CHUNK - plan.tiles.steps) != 0


@gluon.jit
def _entry(edges: Edges, t: gl.constexpr, program: Program) -> Tensor:
    row = edges.entries + program.row * (gl.cdiv(program.length, CHUNK) * CHUNK)
    return gl.load(row + edges.start + t).to(gl.int64)


@gluon.jit
def loaded(
    state: Tensor,
    pool: Tensor,
    aside: Tensor,
    edges: Edges,
    t: gl.constexpr,
    program: Program,
    plan: gl.constexpr,
) -> Tensor:
    """The entry that step `t` names, or else `state`."""
    if edges is not None:
        if (edges.bits >> t) & 1 != 0:
            array, index = pool, _entry(edges, t, program)
            if aside is not None:
                if index == SET_ASIDE:
                    array, index = aside, span_index(program)
            state = load_patch(array, index, program, plan)
    return state


@gluon.jit
def store(
    state: Tensor, pool: Tensor, edges: Edges, t: gl.constexpr, program: Program, plan: gl.constexpr
) -> None:
    """Into the entry that step `t` names, if any."""
    if edges is not None:
        if (edges.bits >> t) & 1 != 0:
            store_patch(pool, _entry(edges, t, program), state, program, plan)
