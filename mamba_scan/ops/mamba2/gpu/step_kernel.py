"""One step: a single pass over the state, in place. A program owns some channels of one head."""

import triton
from triton import language as tl
from triton.language import tensor as Tensor


@triton.jit
def mamba_scan_mamba2_step(
    x: Tensor,
    b: Tensor,
    c: Tensor,
    dt: Tensor,
    log_decay: Tensor,
    d: Tensor,
    z: Tensor,
    entries: Tensor,
    state: Tensor,
    y: Tensor,
    plan: tl.constexpr,
) -> None:
    """With `entries`, each row names its state, and a negative entry is a masked step."""
    channel = tl.program_id(0) % plan.channel_blocks * plan.tile_channels
    channel += tl.arange(0, plan.tile_channels)
    index = tl.program_id(0) // plan.channel_blocks
    row, head = (index // plan.heads).to(tl.int64), index % plan.heads
    entry = row if entries is None else tl.load(entries + row).to(tl.int64)
    exist = channel < plan.channels
    at = index.to(tl.int64) * plan.channels + channel
    value = tl.load(x + at, exist, 0.0).to(tl.float32)
    drive, decay = tl.load(dt + index) * value, tl.exp(tl.load(log_decay + index))
    b += (row * plan.b_groups + head // (plan.heads // plan.b_groups)) * plan.states
    c += (row * plan.c_groups + head // (plan.heads // plan.c_groups)) * plan.states

    result = tl.full([plan.tile_channels], 0.0, tl.float32)
    for first in range(0, plan.states, plan.tile_states):
        states = first + tl.arange(0, plan.tile_states)[:, None]
        live = (states < plan.states) & (entry >= 0)
        patch = (
            state + ((entry * plan.states + states) * plan.heads + head) * plan.channels + channel
        )
        h = decay * tl.load(patch, live & exist, 0.0)
        h += tl.load(b + states, live, 0.0).to(tl.float32) * drive
        tl.store(patch, h, live & exist)
        read = h * tl.load(c + states, live, 0.0).to(tl.float32)
        result += tl.sum(tl.where(live, read, 0.0), 0)

    if d is not None:
        result += value * tl.load(
            d + (head * plan.channels + channel if plan.shared_d else at), exist, 0.0
        )
    if z is not None:
        gate = tl.load(z + at, exist, 0.0).to(tl.float32)
        result *= gate * tl.sigmoid(gate)
    tl.store(y + at, tl.where(entry >= 0, result, 0.0), exist)
