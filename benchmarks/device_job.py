"""All that a new GPU needs, in stages, the most valuable first. It needs no network.

python -m benchmarks.device_job FOLDER [STAGE...] [--kit KIT] [--op OP]

FOLDER gets two files: job.log, and records.zip with the records and the tuned tables.
"""

import argparse
import concurrent.futures
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

_ROOT = Path(__file__).parents[1]
_MAIN = (sys.executable, "-m", "mamba_scan")
_PLATFORMS = {"triton": "cuda,cpu", "numba": "cpu"}


class Command(NamedTuple):
    name: str
    """Also that of its record, if it writes one."""
    words: tuple[str, ...]
    environment: dict[str, str] = {}  # noqa: RUF012


class Job(NamedTuple):
    ops: list[str]
    implementation: str
    records: Path
    kit: Path | None
    tuning_seconds: float

    def ours(self, command: str, op: str, *more: str) -> tuple[str, ...]:
        return (*_MAIN, command, f"--op={op}", f"--implementation={self.implementation}", *more)

    def recorded(self, name: str, *words: str) -> Command:
        return Command(name, (*words, f"--out={self.records / name}.json"))


def parity(job: Job) -> Iterator[Command]:
    for op in job.ops:
        yield job.recorded(f"check-{op}", *job.ours("check", op))
        if job.kit:
            carried = sys.executable, "-m", "benchmarks.device_kit", "check", str(job.kit), op
            yield job.recorded(f"newest-triton-{op}", *carried)


def conformance(job: Job) -> Iterator[Command]:
    pytest = sys.executable, "-m", "pytest", "-q", "-n12", "--dist=worksteal", "--tb=short"
    chosen = "-m", "not (huge or torch)", f"-k{job.implementation}"
    yield Command("conformance", (*pytest, *chosen, "tests/conformance", "tests/ops"))


def peers(job: Job) -> Iterator[Command]:
    for op in job.ops:
        module = sys.executable, "-m", "benchmarks.against_peers"
        yield job.recorded(f"peers-{op}", *module, op, job.implementation)


def sanitizers(job: Job) -> Iterator[Command]:
    from mamba_scan.core.samples import every_option
    from mamba_scan.ops import OPERATORS

    for op in job.ops:
        shape = "--shape=" + ",".join(map(str, OPERATORS[op].ragged_shape))
        for tool in ("memcheck", "racecheck"):
            sanitizer = "compute-sanitizer", "--error-exitcode=1", f"--tool={tool}"
            sanitizer += "--kernel-name", "kns=mamba_scan"
            for slots, dtype in (False, "bfloat16"), (True, "float32"):
                on = (f"--option={name}" for name in sorted(every_option(OPERATORS[op], slots)))
                check = job.ours("check", op, shape, f"--dtype={dtype}", *on)
                # Inside XLA's pool of memory, an overrun would land in some other array, unseen.
                no_pool = {"XLA_PYTHON_CLIENT_ALLOCATOR": "address"}
                yield Command(f"{tool}-{op}-{dtype}", (*sanitizer, *check), no_pool)


def tune(job: Job) -> Iterator[Command]:
    for op in job.ops:
        budget = f"--budget={job.tuning_seconds / len(job.ops)}"
        yield job.recorded(f"tune-{op}", *job.ours("tune", op, budget))


STAGES: dict[str, Callable[[Job], Iterator[Command]]] = {
    stage.__name__: stage for stage in (parity, conformance, peers, sanitizers, tune)
}
_TIMED = ("peers", "tune")  # their commands have the machine to themselves


def run(command: Command, job: Job, deadline: float) -> tuple[str | None, str]:
    """What went wrong, if anything, and all that the command printed."""
    with tempfile.TemporaryDirectory() as own, tempfile.TemporaryFile("w+") as output:
        environment = os.environ | command.environment
        environment |= {
            "JAX_PLATFORMS": _PLATFORMS[job.implementation],  # so that no GPU is an error
            "MAMBA_SCAN_TUNING_DIR": str(job.records / "tables"),
            "PYTHONUNBUFFERED": "1",
            "TMPDIR": own,  # and so a device lock of its own
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
        fault = _wait(command, environment, output, deadline) or _bad_row(command, job)
        output.seek(0)
        return fault, output.read()


def _wait(command: Command, environment: dict, output: object, deadline: float) -> str | None:
    import psutil

    if (seconds := deadline - time.monotonic()) <= 0:
        return "no time was left"
    streams = {"stdout": output, "stderr": subprocess.STDOUT}
    try:
        process = psutil.Popen(command.words, env=environment, cwd=_ROOT, **streams)
    except FileNotFoundError:
        return f"{command.words[0]} is not installed"
    try:
        return (status := process.wait(seconds)) and f"status {status}"
    except psutil.TimeoutExpired:
        # The tuner's workers have process groups of their own, so ours would miss them.
        for each in (*process.children(recursive=True), process):
            with contextlib.suppress(psutil.NoSuchProcess):
                each.send_signal(signal.SIGKILL)
        process.wait()
        return "out of time"


def _bad_row(command: Command, job: Job) -> str | None:
    if not command.words[-1].startswith("--out="):
        return None
    path = job.records / f"{command.name}.json"
    rows = json.loads(path.read_bytes())["results"] if path.exists() else [{"error": "no record"}]
    return next((row["error"] for row in rows if row.get("error")), None)


def run_stage(name: str, job: Job, deadline: float, log: Path) -> bool:
    commands, start = list(STAGES[name](job)), time.monotonic()
    with concurrent.futures.ThreadPoolExecutor(1 if name in _TIMED else os.cpu_count()) as threads:
        outcomes = list(threads.map(lambda command: run(command, job, deadline), commands))
    faults = []
    with log.open("a") as file:
        for command, (fault, printed) in zip(commands, outcomes, strict=True):
            print(f"== {command.name}: {fault or 'passed'}", printed, sep="\n", file=file)
            faults += [f"\n  {command.name}: {fault}"] * bool(fault)
    about = f"the {job.implementation} kernels of {', '.join(job.ops)}"
    verdict = "FAILED" if faults else "passed"
    print(f"{name}, of {about}: {verdict} in {time.monotonic() - start:.0f} s", *faults, flush=True)
    return not faults


def _install(kit: Path, site: Path) -> None:
    pip = sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps"
    subprocess.run([*pip, "--target", site, *kit.glob("*.whl")], check=True)
    sys.path.append(str(site))
    paths = _ROOT, site, *filter(None, [os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, paths))


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=", ".join(STAGES))
    parser.add_argument("--kit", type=Path, help="a folder from `python -m benchmarks.device_kit`")
    parser.add_argument("--op", action="append", help="repeatable; all by default")
    parser.add_argument("--implementation", choices=_PLATFORMS, default="triton")
    parser.add_argument("--seconds", type=float, default=570, help="for all stages together")
    options = parser.parse_args(arguments)
    deadline, kit = time.monotonic() + options.seconds, options.kit and options.kit.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        if kit:
            _install(kit, Path(scratch, "site"))
        from mamba_scan.ops import OPERATORS

        for given, known in (options.stages, STAGES), (options.op or (), OPERATORS):
            if unknown := set(given) - known.keys():
                parser.error(f"{min(unknown)!r} is not one of {', '.join(known)}")
        records, folder = Path(scratch, "records"), options.folder.resolve()
        records.mkdir()
        folder.mkdir(parents=True, exist_ok=True)
        if (folder / "records.zip").exists():  # a later command adds to an earlier one's records
            shutil.unpack_archive(folder / "records.zip", records)
        passed = []
        for name in options.stages or STAGES:
            tuning_seconds = 0.7 * (deadline - time.monotonic())
            job = Job(
                options.op or [*OPERATORS], options.implementation, records, kit, tuning_seconds
            )
            passed.append(run_stage(name, job, deadline, folder / "job.log"))
            shutil.make_archive(str(folder / "records"), "zip", records)
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
