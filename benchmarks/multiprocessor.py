"""A model of one multiprocessor of an H100, which plays a kernel's instructions cycle by cycle.

It obeys the stall counts and scoreboards that the assembler wrote, and queues instructions for
the units that are scarce. It is uncalibrated: use it to rank kernels, never as a measurement.
"""

import numba
import numpy as np

from mamba_scan.targets.gpu.chip import SCHEDULERS
from mamba_scan.targets.gpu.resources import Assembly

CYCLES_A_MILLISECOND = 1.98e6

# What an instruction needs beside its issue slot.
_NOTHING, _SPECIAL, _INTEGER, _PORT, _GLOBAL_LOAD, _BARRIER, _BRANCH = range(7)
_SHARED = ("LDS", "STS", "LDSM", "STSM")
_UNITS = {
    **dict.fromkeys(("MUFU", "F2F", "I2F", "F2I"), _SPECIAL),
    **dict.fromkeys(("IADD3", "VIADD", "LOP3", "PLOP3", "SHF", "PRMT", "LEA", "IABS"), _INTEGER),
    **dict.fromkeys(("ISETP", "FSETP", "HSETP2", "SEL", "FSEL", "MOV", "CS2R", "F2FP"), _INTEGER),
    **dict.fromkeys(("FMNMX", "IMNMX", "VIMNMX"), _INTEGER),
    **dict.fromkeys((*_SHARED, "SHFL", "STG", "LDL", "STL", "LDGSTS"), _PORT),
    "LDG": _GLOBAL_LOAD,
    "BAR": _BARRIER,
    "BRA": _BRANCH,
}
# In cycles.
_SPECIAL_RATE, _SPECIAL_QUEUE, _SPECIAL_LATENCY = 8, 16, 18
_PORT_QUEUE, _SHARED_LATENCY, _GLOBAL_LATENCY, _GLOBAL_PORT = 48, 26, 700, 4
_BARRIER_LATENCY, _BRANCH_LATENCY, _OTHER_LATENCY, _STAGGER = 20, 8, 10, 137
_NO_SCOREBOARD, _WAITING = 7, 1e18
_REPEATS = 4


def cycles(
    code: Assembly, issued: list[int], programs: int, warps: int, shared_cycles: float | None
) -> float:
    """For each warp of so many resident programs to issue these instructions once.

    `shared_cycles` is a warp's true use of the port to shared memory, bank conflicts included.
    """
    names = [code.opcodes[i].split(".") for i in issued]
    units = np.array([_UNITS.get(name[0], _NOTHING) for name in names])
    port = np.array([_port_cycles(name) for name in names])
    shared = np.array([name[0] in _SHARED for name in names])
    if shared_cycles:
        port[shared] *= shared_cycles / port[shared].sum()
    stream = (np.tile(v, _REPEATS) for v in (units, port, np.take(code.controls, issued)))
    return _play(*stream, programs, warps) / _REPEATS


def _port_cycles(name: list[str]) -> float:
    if name[0] not in _SHARED:
        return 1.0 if name[0] == "SHFL" else _GLOBAL_PORT
    words = 4 if {"128", "4"} & {*name} else 2 if {"64", "2"} & {*name} else 1
    return max(words / 2, 1) if name[0] == "LDS" else words


@numba.njit(cache=True)
def _play(
    units: np.ndarray, port: np.ndarray, controls: np.ndarray, programs: int, warps: int
) -> int:
    count = programs * warps
    place, arrived = np.zeros(count, np.int64), np.zeros(programs, np.int64)
    ready, boards = np.arange(count) // warps * float(_STAGGER), np.zeros((count, 8))
    free, latest = np.zeros((SCHEDULERS, _BRANCH + 1)), np.arange(SCHEDULERS)
    now, port_free, running = 0, 0.0, count
    while running:
        for scheduler in range(min(SCHEDULERS, count)):
            # The warp that issued last goes on if it can; else the oldest that can takes over.
            for turn in range(scheduler - SCHEDULERS, count, SCHEDULERS):
                warp = latest[scheduler] if turn < 0 else turn
                if ready[warp] > now:
                    continue
                unit, control = units[place[warp]], controls[place[warp]]
                for board in range(6):
                    if control >> (11 + board) & 1:
                        ready[warp] = max(ready[warp], boards[warp, board])
                pipe = _PORT if unit == _GLOBAL_LOAD else unit
                queue = _SPECIAL_QUEUE if unit == _SPECIAL else 0
                port_full = pipe == _PORT and port_free > now + _PORT_QUEUE
                if ready[warp] > now or free[scheduler, pipe] > now + queue or port_full:
                    continue

                written = read = float(now + _OTHER_LATENCY)
                if unit == _SPECIAL:
                    start = max(free[scheduler, pipe], now)
                    free[scheduler, pipe] = read = start + _SPECIAL_RATE
                    written = start + _SPECIAL_LATENCY
                elif pipe in (_INTEGER, _PORT):
                    free[scheduler, pipe] = now + 2
                if pipe == _PORT:
                    port_free = max(port_free, now) + port[place[warp]]
                    latency = _GLOBAL_LATENCY if unit == _GLOBAL_LOAD else _SHARED_LATENCY
                    written, read = port_free + latency, port_free + 6
                for board, time in ((control >> 5 & 7, written), (control >> 8 & 7, read)):
                    if board != _NO_SCOREBOARD:
                        boards[warp, board] = max(boards[warp, board], time)
                ready[warp] = now + max(control & 15, 1) + _BRANCH_LATENCY * (unit == _BRANCH)
                place[warp] += 1
                latest[scheduler] = warp
                if unit == _BARRIER:
                    first = warp // warps * warps
                    ready[warp] = _WAITING
                    arrived[warp // warps] += 1
                    if arrived[warp // warps] % warps == 0:
                        ready[first : first + warps] = max(now, port_free) + _BARRIER_LATENCY
                if place[warp] == len(units):
                    ready[warp], running = _WAITING, running - 1
                break
        now += 1
    return now
