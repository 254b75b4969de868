"""The selective scan's time on an H100, by a model. It needs no GPU, and measures nothing.

python -m benchmarks.modelled
"""

from dataclasses import replace

from benchmarks import multiprocessor, traffic
from mamba_scan import GpuTiles
from mamba_scan._rounding import ceil_div
from mamba_scan.core.arrays import GRADIENT
from mamba_scan.core.operator import Shape
from mamba_scan.ops.mamba1.gpu import counts
from mamba_scan.ops.mamba1.operands import CHUNK, Mode
from mamba_scan.targets.gpu.chip import SCHEDULERS, capability
from mamba_scan.targets.gpu.launch import Launch
from mamba_scan.targets.gpu.resources import assemble
from mamba_scan.tiles import Device, Problem, look_up
from tests.support.emulation import imaginary_gpu
from tuning import shape_set

_BYTES_A_MILLISECOND = 3e9


def milliseconds(
    device: Device,
    direction: str,
    tiles: GpuTiles,
    shape: Shape,
    dtype: str = "bfloat16",
    checkpoints: bool = True,
) -> float:
    """Of a gated call: its kernels, and XLA's reading of their partial sums."""
    v = counts.abstract_operands(shape, dtype, gated=True)
    mode = Mode(delta_softplus=True, checkpoints=checkpoints)
    *summaries, main = counts.launches_of(direction, v, mode, tiles, device)
    shared_cycles = _shared_cycles(device, direction, tiles, shape[3], dtype, gated=True)
    total = _kernel(main, device, direction == "backward", shared_cycles)
    for summary in summaries:  # the programs of one span have nothing to do
        spans = ceil_div(*summary.scalars["extent"])
        busy = replace(summary, programs=summary.programs // spans * (spans - 1))
        total += _kernel(busy, device, False, None)
    summed = [name for name in main.outputs if name.startswith(GRADIENT) or name == "y"]
    parts = (main.outputs[name] for name in summed if main.outputs[name].shape[1] > 1)
    return total + sum(4 * part.size for part in parts) / _BYTES_A_MILLISECOND


def cycles_an_update(device: Device, direction: str, tiles: GpuTiles, dtype: str) -> float:
    """A scheduler's, for a warp's update of the bare scan, on a multiprocessor that is full."""
    v = counts.abstract_operands((8, 2048, 1536, tiles.states), dtype)
    (launch,) = counts.launches_of(direction, v, Mode(checkpoints=True), tiles, device)
    code = assemble(launch.compile(capability(device)))
    issued = counts.one_chunk(code, tiles, direction == "backward")
    programs = int(code.warps_per_scheduler * SCHEDULERS) // tiles.warps
    shared_cycles = _shared_cycles(device, direction, tiles, tiles.states, dtype)
    cycles = multiprocessor.cycles(code, issued, programs, tiles.warps, shared_cycles)
    return cycles / (code.warps_per_scheduler * _updates(tiles))


def _updates(tiles: GpuTiles) -> int:
    """Of one thread in one chunk."""
    return CHUNK * tiles.thread_states * tiles.thread_channels


def _shared_cycles(
    device: Device, direction: str, tiles: GpuTiles, states: int, dtype: str, gated: bool = False
) -> float:
    unsplit = replace(device, family="sm_90", cores=1)  # every chip makes the same accesses
    return traffic.count(unsplit, direction, tiles, states, dtype, gated).shared_cycles * _updates(
        tiles
    )


def _kernel(launch: Launch, device: Device, backward: bool, shared_cycles: float | None) -> float:
    code = assemble(launch.compile(capability(device)))
    issued = counts.one_chunk(code, launch.plan.tiles, backward)
    resident = int(code.warps_per_scheduler * SCHEDULERS) // launch.warps
    waves, rest = divmod(ceil_div(launch.programs, device.cores), resident)
    chunk = sum(
        times * multiprocessor.cycles(code, issued, programs, launch.warps, shared_cycles)
        for times, programs in ((waves, resident), (1, rest))
        if times and programs
    )
    _, span_length = launch.scalars["extent"]
    return chunk * span_length / CHUNK / multiprocessor.CYCLES_A_MILLISECOND


def main() -> None:
    device = imaginary_gpu(90)
    for shape in shape_set("published"):
        config, _ = look_up(GpuTiles, device, Problem(*shape, "bfloat16"))
        alone = milliseconds(device, "forward", config.forward, shape, checkpoints=False)
        forward = milliseconds(device, "forward", config.forward, shape)
        backward = milliseconds(device, "backward", config.backward, shape)
        print(f"{shape}: modelled {alone:.2f} ms forward, {forward + backward:.2f} with backward")


if __name__ == "__main__":
    main()
