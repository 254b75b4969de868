"""What a program of the backward kernel owns, and how it fetches the inputs of each turn.

A turn takes one block of channels of one head. Its inputs arrive during the turn before.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import shared_memory_descriptor as Shared, tensor as Tensor
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from mamba_scan.ops.mamba2.gpu import pieces, weights as factors
from mamba_scan.ops.mamba2.gpu.pieces import CARRIED, Columns, Patch, Row


class Program(NamedTuple):
    chunk: Row
    for_b: Tensor
    run: Tensor
    state: Tensor
    """The first of its block."""


class State(NamedTuple):
    pointer: Tensor
    exists: Tensor


class Stages(NamedTuple):
    """The inputs of two turns."""

    mine: Shared
    """The values of the steps whose gradient is made: `x` for `b`, the gradient of `y` for `c`."""
    theirs: Shared
    near_state: Shared
    far_state: Shared
    """For `c` alone, the state's gradient. It is used first, so one buffer will do."""
    weights: Shared


@gluon.jit
def locate(length: Tensor, plan: gl.constexpr) -> Program:
    index, chunks = gl.program_id(0) // 2, gl.cdiv(length, plan.steps)
    state = index % plan.state_blocks * plan.tile_states
    index //= plan.state_blocks
    runs: gl.constexpr = plan.heads // plan.run_heads
    run, index = index % runs, index // runs
    begin = index % chunks * plan.steps
    chunk = Row(
        (index // chunks).to(gl.int64), length, begin, gl.minimum(begin + plan.steps, length)
    )
    return Program(chunk, gl.program_id(0) % 2 == 1, run, state)


@gluon.jit
def patch_of(turn: Tensor, program: Program, plan: gl.constexpr) -> Patch:
    head = program.run * plan.run_heads + turn // plan.channel_blocks
    return Patch(head, program.state, turn % plan.channel_blocks * plan.tile_channels)


@gluon.jit
def state_beside(
    piece: Row,
    after: gl.constexpr,
    checkpoints: Tensor,
    at_ends: Tensor,
    cuts: Tensor,
    plan: gl.constexpr,
) -> State:
    """The state `after` the piece in time, or else before it."""
    edge = piece.end if after else piece.begin
    code = gl.to_tensor(CARRIED) if cuts is None else pieces.state_beside(piece, after, cuts)
    inner = (code == CARRIED) & (edge > 0) & (edge < piece.length)
    index = piece.index * ((piece.length - 1) // plan.steps) + edge // plan.steps - 1
    pointer = pieces.state_at(checkpoints, index, plan)
    if at_ends is None:
        return State(pointer, inner)
    else:
        end = pieces.state_at(at_ends, gl.where(code == CARRIED, piece.index, code), plan)
        return State(gl.where(inner, pointer, end), (code == CARRIED) | (code >= 0))


@gluon.jit
def fetch_projection(
    b: Tensor,
    c: Tensor,
    take_b: Tensor,
    piece: Row,
    program: Program,
    mask: Tensor,
    plan: gl.constexpr,
) -> Shared:
    buffer = pieces.allocate(1, plan.steps, plan.tile_states, b.dtype.element_ty).index(0)
    groups = gl.where(take_b, plan.b_groups, plan.c_groups)
    at = Columns(program.run * plan.run_heads // (plan.heads // groups), groups, program.state)
    pieces.fetch(buffer, gl.where(take_b, b, c), piece, at, plan.states, mask, plan)
    async_copy.commit_group()
    return buffer


@gluon.jit
def allocate(value_type: gl.constexpr, state_type: gl.constexpr, plan: gl.constexpr) -> Stages:
    return Stages(
        pieces.allocate(2, plan.steps, plan.tile_channels, value_type),
        pieces.allocate(2, plan.steps, plan.tile_channels, value_type),
        pieces.allocate(2, plan.tile_states, plan.tile_channels, state_type),
        pieces.allocate(1, plan.tile_states, plan.tile_channels, state_type).index(0),
        factors.allocate(plan),
    )


@gluon.jit
def fetch(
    stages: Stages,
    turn: Tensor,
    values: gl.tuple,
    state: State,
    weights: Tensor,
    piece: Row,
    program: Program,
    mask: Tensor,
    plan: gl.constexpr,
) -> None:
    stage, patch = turn % 2, patch_of(turn, program, plan)
    at = Columns(patch.head, plan.heads, patch.channel)
    pieces.fetch(stages.mine.index(stage), values[0], piece, at, plan.channels, mask, plan)
    pieces.fetch(stages.theirs.index(stage), values[1], piece, at, plan.channels, mask, plan)
    pieces.fetch_patch(stages.near_state.index(stage), state.pointer, state.exists, patch, plan)
    factors.fetch(stages.weights.index(stage), weights, piece, patch.head, plan)


@gluon.jit
def fetch_far_state(
    buffer: Shared, turn: Tensor, grad_h: State, program: Program, plan: gl.constexpr
) -> None:
    """The last of a turn's inputs."""
    if (turn < plan.run_heads * plan.channel_blocks) & (not program.for_b):
        pieces.fetch_patch(
            buffer, grad_h.pointer, grad_h.exists, patch_of(turn, program, plan), plan
        )
    async_copy.commit_group()
