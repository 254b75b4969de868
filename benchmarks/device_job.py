"""All that a new accelerator needs, in stages of under 8 minutes, the most valuable first.

python -m benchmarks.device_job FOLDER [STAGE...]
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

_SECONDS = 470
_MAIN = [sys.executable, "-m", "mamba_scan"]


def stages(folder: Path) -> dict[str, list[str]]:
    experiments = [sys.executable, "-m", "benchmarks.experiments", str(folder)]
    small = [
        "check",
        "--shape=2,129,100,16",
        "--shape=1,40,24,133",
        "--option=segment_ids",
        "--option=z",
    ]
    sanitizer = [
        "compute-sanitizer",
        "--error-exitcode=1",
        "--kernel-name",
        "kns=mamba_scan",
        "--tool",
    ]
    return {
        "check": [*_MAIN, "check", f"--out={folder / 'check.json'}"],
        "conformance": [sys.executable, "-m", "pytest", "-n8", "-ktriton", "tests/conformance"],
        "memcheck": [*sanitizer, "memcheck", *_MAIN, *small],
        "racecheck": [*sanitizer, "racecheck", *_MAIN, *small],
        "peers": [*experiments, "other-libraries"],
        "tune": [*_MAIN, "tune", "--budget=400", f"--out={folder / 'tune.json'}"],
        "fixed-tiles": [*experiments, "fixed-tiles", "step"],
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="STAGE", help=", ".join(stages(Path())))
    options = parser.parse_args()
    commands, failures = stages(folder := options.folder.resolve()), 0
    if unknown := set(options.names) - commands.keys():
        parser.error(f"there is no stage {min(unknown)!r}")
    folder.mkdir(parents=True, exist_ok=True)
    # Importing this package lets jax-triton use Triton 3.6, and worker processes need that too.
    (folder / "sitecustomize.py").write_text("import benchmarks\n")
    paths = [folder, Path(__file__).parents[1], *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "MAMBA_SCAN_TUNING_DIR": str(folder / "tables"),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    for name in options.names or commands:
        with (folder / f"{name}.log").open("w") as log:
            try:
                status = subprocess.call(
                    commands[name], stdout=log, stderr=log, env=environment, timeout=_SECONDS
                )
                outcome = f"failed with status {status}" if status else "done"
            except (subprocess.TimeoutExpired, FileNotFoundError) as error:
                outcome = f"failed: {type(error).__name__}"
        failures += outcome != "done"
        print(f"{name}: {outcome}; see {log.name}", flush=True)
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())
