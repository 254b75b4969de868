"""Compiles sides and calls them, in this process or, run as a script, for another one.

A worker may have another revision of the package on its path, so this file uses nothing from the
package but its public functions, and exchanges only built-in types and NumPy arrays.
"""

import functools
import pkgutil
import statistics
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Protocol, TypedDict

import jax
import numpy as np
import psutil

_SHORTEST_BATCH = 2e-3  # seconds; a faster call is repeated to fill it
_SLOW_CALL = 0.5  # seconds; a cold start is lost in such a call, so none is discarded
_NOT_MOVED = ("dy", "dfinal", "state")


class Work(TypedDict):
    mode: str
    function: str
    """The public name of the operator's function, or of its step."""
    positional: list[str]
    """The arguments that a side gets by position."""
    arrays: dict[str, Any]
    """The arguments by name; also `state` for a step, and `dy` and `dfinal` for a gradient."""
    switches: dict[str, Any]
    types: dict[str, Any]
    """Of `y` and `state`."""


class Program(Protocol):
    """A side, ready to run. An object with a `prepare(work)` that returns one can be a side."""

    temp_bytes: int | None

    def run(self, calls: int) -> None:
        """Returns when the device has finished."""

    def outputs(self) -> dict[str, np.ndarray]:
        """`y`, `state`, or "d" and an argument's name for its gradient, as the mode has them."""

    def kernel_ms(self) -> float | None:
        """The time that one call keeps a GPU busy."""


class JaxProgram:
    def __init__(self, function: Callable[..., Any], work: Work) -> None:
        self.mode, self.arrays = work["mode"], jax.device_put(work["arrays"])
        fixed = {k: v for k, v in self.arrays.items() if v.dtype.kind in "biu"}
        moving = {k: v for k, v in self.arrays.items() if k not in (*fixed, *_NOT_MOVED)}

        cotangents = {"y": self.arrays.get("dy"), "state": self.arrays.get("dfinal")}
        names = ("y", "state") if "return_final_state" in work["switches"] else ("y",)

        def forward(moving: Any, fixed: Any) -> dict[str, Any]:
            results = invoke(function, moving | fixed, work)
            if names[1:] and not isinstance(results, tuple | list):
                raise TypeError("with return_final_state, it should return (y, state)")
            return dict(zip(names, results if names[1:] else [results], strict=True))

        def linearise(moving: Any, fixed: Any) -> Any:
            return jax.vjp(lambda moving: forward(moving, fixed), moving)

        def backward(pull_back: Any, cotangents: Any) -> dict[str, Any]:
            gradients = pull_back({name: cotangents[name] for name in names})[0]
            return {"d" + name: value for name, value in gradients.items()}

        def both(moving: Any, fixed: Any, cotangents: Any) -> dict[str, Any]:
            results, pull_back = linearise(moving, fixed)
            return results | backward(pull_back, cotangents)

        def step(state: Any, others: Any) -> dict[str, Any]:
            results = invoke(function, {"state": state} | others, work)
            return dict(zip(("y", "state"), results, strict=True))

        self.arguments: list[Any]
        if self.mode == "fwd":
            jitted, self.arguments = jax.jit(forward), [moving, fixed]
        elif self.mode == "fwd_bwd":
            jitted, self.arguments = jax.jit(both), [moving, fixed, cotangents]
        elif self.mode == "bwd":
            _, pull_back = _compile(jax.jit(linearise), moving, fixed)(moving, fixed)
            jitted, self.arguments = jax.jit(backward), [pull_back, cotangents]
        else:
            jitted = jax.jit(step, donate_argnums=0)
            self.arguments = [self._fresh_state(), moving | fixed]
        self.compiled = _compile(jitted, *self.arguments)
        self.temp_bytes: int | None = self.compiled.memory_analysis().temp_size_in_bytes
        self.platform = next(iter(self.arrays["x"].devices())).platform

    def run(self, calls: int) -> None:
        for _ in range(calls):
            results = self.compiled(*self.arguments)
            if self.mode == "step":
                self.arguments[0] = results["state"]
            if self.platform == "cpu":  # where queued calls might overlap; a GPU takes them in turn
                jax.block_until_ready(results)
        jax.block_until_ready(results)

    def outputs(self) -> dict[str, np.ndarray]:
        first = self._fresh_state() if self.mode == "step" else self.arguments[0]
        return jax.device_get(self.compiled(first, *self.arguments[1:]))

    def kernel_ms(self) -> float | None:
        # The profiler calls twice with the same arguments, which a donated state does not survive.
        if self.platform != "gpu" or self.mode == "step":
            return None
        from jax.experimental.mosaic.gpu import profiler

        return profiler.Cupti(finalize=False).measure(self.compiled)(*self.arguments)[1]

    def _fresh_state(self) -> jax.Array:
        return jax.numpy.copy(self.arrays["state"])


def invoke(function: Callable[..., Any], arrays: dict[str, Any], work: Work) -> Any:
    named = dict(arrays)
    leading = [named.pop(name) for name in work["positional"] if name in named]
    return function(*leading, **named, **work["switches"])


def _compile(jitted: Any, *arguments: Any) -> Any:
    compiled = jitted.lower(*arguments).compile()
    memory = compiled.memory_analysis()
    needed = memory.temp_size_in_bytes + memory.output_size_in_bytes
    # An accelerator refuses cleanly; on the host, the system would kill the process instead.
    if jax.default_backend() == "cpu" and needed > (free := psutil.virtual_memory().available):
        raise MemoryError(f"needs {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free")
    return compiled


class Host:
    """Holds one piece of work, and the sides that are being timed on it."""

    def load(self, work: Work) -> None:
        self.work = work
        self.on_device: Work = {**work, "arrays": jax.device_put(work["arrays"])}
        self.programs: dict[Any, Program] = {}
        self.seconds: dict[Any, float] = {}

    def prepare(self, key: Any, target: Any) -> dict[str, Any]:
        """`target` is a function, its "module:name", or keywords for this package's own."""
        if isinstance(target, str):
            target = pkgutil.resolve_name(target)
        elif isinstance(target, dict):
            own = pkgutil.resolve_name(f"mamba_scan:{self.work['function']}")
            target = functools.partial(own, **target)
        start = time.perf_counter()
        if hasattr(target, "prepare"):
            program = target.prepare(self.work)
        else:
            program = JaxProgram(target, self.on_device)
        self.programs[key] = program
        return {"compile_s": time.perf_counter() - start, "temp_bytes": program.temp_bytes}

    def outputs(self, key: Any) -> dict[str, np.ndarray]:
        return self.programs[key].outputs()

    def sample(self, key: Any, seconds: float = 0.025) -> float:
        """The milliseconds of one call: after a discarded one, the median over about `seconds`."""
        if self.seconds.get(key, 0) < _SLOW_CALL:
            self.seconds[key] = self._time(key, 1)
        calls = max(1, round(_SHORTEST_BATCH / self.seconds[key]))
        batches = max(1, round(seconds / (calls * self.seconds[key])))
        return 1e3 * statistics.median(self._time(key, calls) for _ in range(batches))

    def kernel_ms(self, key: Any) -> float | None:
        return self.programs[key].kernel_ms()

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)

    def close(self) -> None:
        vars(self).clear()

    def _time(self, key: Any, calls: int) -> float:
        start = time.perf_counter()
        self.programs[key].run(calls)
        return (time.perf_counter() - start) / calls


def describe(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    out_of_memory = isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in first_line
    return f"{'out of memory' if out_of_memory else type(error).__name__}: {first_line}"


def _serve(connection: Connection) -> None:
    host = Host()
    while True:
        try:
            method, arguments = connection.recv()
        except (EOFError, OSError):  # the parent has gone
            return
        try:
            connection.send((None, getattr(host, method)(*arguments)))
        except Exception as error:
            connection.send((describe(error), None))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
