"""The custom call: checks XLA's buffers, and runs a kernel's tasks on XLA's own thread pool.

Nothing here takes the GIL or keeps state between calls. The calling thread works too and never
waits: if others are still busy when it runs out of tasks, it hands XLA a future.
"""

import ctypes
import sys
from functools import partial

from llvmlite import ir

from mamba_scan.targets.cpu import emit, xla_abi
from mamba_scan.targets.cpu.emit import I32, I64, VOID, Int, IntLike, Variable, fetch_add, when
from mamba_scan.targets.cpu.memory import CACHE_LINE, Arena, Buffer
from mamba_scan.targets.cpu.plan import Plan, Sizes
from mamba_scan.targets.cpu.xla_abi import Record, call_api

ENTRY = "handler"

_COST_PER_THREAD = 1 << 17  # less takes less time than waking a thread does
_HELPINGS_PER_THREAD = 32  # small tasks are taken many at a time, since taking them has a cost
_HUGE_PAGE, _MADV_HUGEPAGE = 1 << 21, 14

# Shared by the threads of one call, and followed in memory by their scratch space.
_Job = xla_abi.struct(
    "batch length channels entries"
    " api future helping next_task next_seat unfinished holders buffers",
    buffers=ctypes.c_int64 * 32,
)


def build(plan: Plan) -> ir.Module:
    module, arenas = ir.Module(), []

    def run_tasks(job: Int, first: Int, count: Int, scratch: Int) -> None:
        arenas.append(Arena(scratch))
        record = Record(_Job, job)
        sizes, buffers = _sizes(record), _buffers(plan, record)
        for i in emit.loop(count):
            plan.trace(sizes, buffers, first + i, arenas[0])

    task = emit.define(module, "task", 4, run_tasks)
    task.attributes.add("noinline")
    worker = emit.define(module, "worker", 1, partial(_work, plan, task, arenas[0].size))
    task.linkage = worker.linkage = "internal"
    emit.define(module, ENTRY, 1, partial(_handle, plan, worker, arenas[0].size))
    return module


def _handle(plan: Plan, worker: ir.Function, scratch_size: int, address: Int) -> None:
    frame = Record(xla_abi.CallFrame, address)
    api = frame["api"]
    _answer_metadata_query(frame)
    sizes, addresses = _checked_buffers(plan, frame)
    threads = _thread_count(plan, frame, sizes)

    size = ctypes.sizeof(_Job) + CACHE_LINE + threads * scratch_size
    job = Record(_Job, Int(emit.call("malloc", I64, size.ir)))
    _require(frame, job.address.differs(0), xla_abi.RESOURCE_EXHAUSTED, "no memory for scratch")
    # This thread counts as one more task, so that no worker finishes the job behind its back.
    job["unfinished"], job["holders"] = plan.tasks(sizes) + 1, threads + 1
    job["helping"] = plan.tasks(sizes) // (threads * _HELPINGS_PER_THREAD) + 1
    job["next_task"] = job["next_seat"] = job["future"] = 0
    job["api"], (job["batch"], job["length"], job["channels"], job["entries"]) = api, sizes
    for i, data in enumerate(addresses):
        emit.store(job.at("buffers") + 8 * i, data)
    if sys.platform == "linux":
        buffers = _buffers(plan, job)
        for name, _ in plan.outputs:
            if name not in dict(plan.inputs):
                _ask_for_huge_pages(buffers[name])

    for _ in emit.loop(threads - 1):
        arguments = {"ctx": frame["ctx"], "task": emit.address_of(worker), "data": job.address}
        with when(_failed(api, call_api(api, "ThreadPool_Schedule", **arguments)[0])):
            fetch_add(job.at("holders"), -1)
    emit.call_at(emit.address_of(worker), job.address)

    def others_busy() -> Int:
        return fetch_add(job.at("unfinished"), 0) > 1

    with when(others_busy()):
        error, created = call_api(api, "Future_Create")
        for promised in emit.either(~_failed(api, error)):
            if promised:
                job["future"] = frame["future"] = created["future"]
                _finish(job, 1)
            else:
                with emit.while_loop(others_busy):
                    emit.call("sched_yield", I32)
    _release(job)


def _work(plan: Plan, task: ir.Function, scratch_size: int, address: Int) -> None:
    """Takes tasks until none is left. A worker that starts late touches nothing but the job."""
    job = Record(_Job, address)
    first_seat = (address + (ctypes.sizeof(_Job) + CACHE_LINE - 1)) & -CACHE_LINE
    scratch = first_seat + fetch_add(job.at("next_seat"), 1) * scratch_size
    tasks, helping = plan.tasks(_sizes(job)), job["helping"]
    first = Variable(fetch_add(job.at("next_task"), helping))
    with emit.while_loop(lambda: first.value < tasks):
        count = emit.minimum(tasks - first.value, helping)
        emit.call_at(emit.address_of(task), address, first.value, count, scratch)
        _finish(job, count)
        first.value = fetch_add(job.at("next_task"), helping)
    _release(job)


def _finish(job: Record, tasks: IntLike) -> None:
    with when(fetch_add(job.at("unfinished"), 0 - tasks).equals(tasks)):
        _failed(job["api"], call_api(job["api"], "Future_SetAvailable", future=job["future"])[0])


def _release(job: Record) -> None:
    with when(fetch_add(job.at("holders"), -1).equals(1)):
        emit.call("free", VOID, job.address.ir)


def _sizes(job: Record) -> Sizes[Int]:
    return Sizes(*(job[name] for name in Sizes._fields))


def _buffers(plan: Plan, job: Record) -> dict[str, Buffer]:
    return {
        name: Buffer(emit.load(job.at("buffers") + 8 * i), dtype, plan.shape(name, _sizes(job)))
        for i, (name, dtype) in enumerate(plan.inputs + plan.outputs)
    }


def _answer_metadata_query(frame: Record) -> None:
    """XLA asks which version a handler speaks. Its header has been checked, so that is its own."""
    extension = Record(xla_abi.MetadataExtension, frame["extension_start"])
    with (
        when(extension.address.differs(0)),
        when(extension.part("extension_base")["type"].equals(xla_abi.METADATA_EXTENSION)),
    ):
        ours = Record(xla_abi.Metadata, extension["metadata"]).part("api_version")
        theirs = Record(xla_abi.Api, frame["api"]).part("api_version")
        for name, _ in xla_abi.Version._fields_:
            ours[name] = theirs[name]
        emit.leave(0)


def _checked_buffers(plan: Plan, frame: Record) -> tuple[Sizes[Int], list[Int]]:
    """Reads the sizes from `x`, and refuses buffers that the kernel would overrun or misread."""
    require = partial(_require, frame, code=xla_abi.INVALID_ARGUMENT)
    buffers = []
    for side, expected in (("args", plan.inputs), ("rets", plan.outputs)):
        given = frame.part(side)
        require(given["size"].equals(len(expected)), message="wrong number of buffers")
        addresses = (emit.load(given[side] + 8 * i) for i in range(len(expected)))
        buffers += [Record(xla_abi.Buffer, address) for address in addresses]

    x, names = buffers[0], [name for name, _ in plan.inputs]
    require(x["rank"].equals(len(plan.shape("x", Sizes(1, 1, 1)))), message="x has the wrong rank")
    batch, length, channels = (emit.load(x["dims"] + 8 * axis) for axis in range(3))
    entries = emit.load(buffers[names.index("pool")]["dims"]) if "pool" in names else 0
    sizes = Sizes(batch, length, channels, entries)
    require(plan.accepts(sizes), message="x has a wrong shape")
    for buffer, (name, dtype) in zip(buffers, plan.inputs + plan.outputs, strict=True):
        shape = plan.shape(name, sizes)
        fits = Variable(buffer["rank"].equals(len(shape)))
        with when(fits.value):
            fits.value = buffer["dtype"].equals(xla_abi.DTYPES[dtype])
            for axis, size in enumerate(shape):
                fits.value &= emit.load(buffer["dims"] + 8 * axis).equals(size)
        require(fits.value, message=f"{name} has a wrong shape or type")
    return sizes, [buffer["data"] for buffer in buffers]


def _thread_count(plan: Plan, frame: Record, sizes: Sizes[Int]) -> Int:
    wanted = emit.minimum(plan.tasks(sizes), plan.cost(sizes) // _COST_PER_THREAD)
    threads = Variable(Int(1))
    with when(wanted > 1):
        pool = emit.stack(8)
        error, _ = call_api(
            frame["api"], "ThreadPool_NumThreads", ctx=frame["ctx"], num_threads=pool
        )
        _failed(frame["api"], error)  # there is no pool, and its size stays zero
        with when(emit.load(pool) > 1):
            threads.value = emit.minimum(wanted, emit.load(pool))
    return threads.value


def _ask_for_huge_pages(buffer: Buffer) -> None:
    """XLA maps large outputs afresh for each call, and small pages would fault all the time."""
    with when(buffer.size >= 2 * _HUGE_PAGE):
        start = (buffer.address + (_HUGE_PAGE - 1)) & -_HUGE_PAGE
        length = (buffer.address + buffer.size - start) & -_HUGE_PAGE
        emit.call("madvise", I32, start.ir, length.ir, I32(_MADV_HUGEPAGE))


def _require(frame: Record, test: Int, code: IntLike, message: str) -> None:
    with when(~test):
        text = emit.text(f"mamba_scan: {message}")
        emit.leave(call_api(frame["api"], "Error_Create", message=text, errc=code)[0])


def _failed(api: Int, error: Int) -> Int:
    """Whether a call into XLA gave an error, which is then freed."""
    with when(error.differs(0)):
        call_api(api, "Error_Destroy", error=error)
    return error.differs(0)
