"""All that a GPU kernel is specialised on. Batch and length are left to run time."""

from dataclasses import dataclass

from mamba_scan._rounding import ceil_div
from mamba_scan.ops.mamba2.operands import Mode, Operands
from mamba_scan.tiles import Device

# TF32 has the precision of float16, and the range that a state needs.
_PRECISIONS = {"bfloat16": "bfloat16", "float16": "tf32", "float32": "three_tf32"}


@dataclass(frozen=True)
class Plan:
    heads: int
    channels: int
    states: int
    b_groups: int
    c_groups: int
    precision: str
    """How tensor cores multiply."""
    warpgroups: bool
    """Whether products use Hopper's asynchronous `wgmma`, and not `mma.sync`."""
    reverse: bool
    shared_d: bool
    """Whether `d` has one row for the whole batch."""
    steps: int = 1
    """In a chunk."""
    tile_channels: int = 1
    tile_states: int = 1
    warps: int = 4
    stages: int = 2
    adjoint: bool = False
    """Whether a sweep carries the state's gradient, against the direction of the scan."""
    leave_with_dt: bool = False
    """Whether the weights' decay to the piece's end is multiplied by `dt`, as sweeps want it."""
    run_heads: int = 1
    """How many heads one program sums the gradients of `b` and `c` over."""
    shared_scores: bool = True
    """Whether that program has room for c·b in shared memory."""

    @classmethod
    def of(cls, v: Operands, mode: Mode, device: Device) -> "Plan":
        """The fields that all kernels of a call share."""
        *_, heads, channels = v.x.shape
        sizes = heads, channels, v.b.shape[-1], v.b.shape[-2], v.c.shape[-2]
        precision = _PRECISIONS[v.x.dtype.name]
        warpgroups = device.family == "sm_90" and precision == "bfloat16"
        return cls(*sizes, precision, warpgroups, mode.reverse, v.d is not None and len(v.d) == 1)

    @property
    def channel_blocks(self) -> int:
        return ceil_div(self.channels, self.tile_channels)

    @property
    def state_blocks(self) -> int:
        return ceil_div(self.states, self.tile_states)

    @property
    def descending(self) -> bool:
        """Whether a sweep goes from the last step to the first."""
        return self.reverse != self.adjoint

    @property
    def precise(self) -> bool:
        """Whether sums of log decays need more than one float32."""
        return self.precision != "bfloat16"
