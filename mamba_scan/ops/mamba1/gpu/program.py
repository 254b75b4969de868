"""What one program owns: a block of states by a block of channels, in one span of one batch row.

Positions count steps in the order of the scan.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import tensor as Tensor

from mamba_scan.ops.mamba1 import operands

CHUNK = gl.constexpr(operands.CHUNK)


class Program(NamedTuple):
    row: Tensor
    span: Tensor
    spans: Tensor
    state_block: Tensor
    channel_block: Tensor
    begin: Tensor
    end: Tensor
    length: Tensor
    lead: Tensor
    """Positions before the first step. A reverse scan starts within a chunk."""


@gluon.jit
def locate(extent: gl.tuple, plan: gl.constexpr) -> Program:
    """The grid has one axis, since the other two stop at 65,535."""
    length, span_length = extent
    spans = gl.cdiv(length, span_length)
    index = gl.program_id(0).to(gl.uint32)
    channel_block = (index % plan.channel_blocks).to(gl.int32)
    index //= plan.channel_blocks
    state_block = (index % plan.state_blocks).to(gl.int32)
    part = (index // plan.state_blocks).to(gl.int32)
    row, span = (part // spans).to(gl.int64), part % spans
    begin = span * span_length
    lead = -length & (CHUNK - 1) if plan.reverse else 0
    end = gl.minimum(begin + span_length, lead + length)
    return Program(row, span, spans, state_block, channel_block, begin, end, length, lead)


@gluon.jit
def span_index(program: Program) -> Tensor:
    """This program's place in an array of [B, spans, ...]."""
    return program.row * program.spans + program.span


@gluon.jit
def own_channels(
    program: Program, layout: gl.constexpr, plan: gl.constexpr
) -> tuple[Tensor, Tensor]:
    """The program's channels as a row, and which of them exist."""
    band = program.channel_block // plan.blocks_per_band
    within_band = program.channel_block % plan.blocks_per_band * plan.tiles.channels
    within_band += gl.arange(0, plan.tiles.channels, gl.SliceLayout(0, layout))[None, :]
    exist = (within_band < plan.band_width) | (plan.band_width % plan.tiles.channels == 0)
    return band * plan.band_width + within_band, exist


@gluon.jit
def own_states(program: Program, layout: gl.constexpr, plan: gl.constexpr) -> tuple[Tensor, Tensor]:
    """The program's states, and which of them exist."""
    states = program.state_block * plan.tiles.states + gl.arange(0, plan.tiles.states, layout)
    return states, (states < plan.states) | (plan.states % plan.tiles.states == 0)
