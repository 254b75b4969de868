"""Compiles each plan once, keeps the machine code on disk, and registers it with XLA."""

import contextlib
import ctypes
import hashlib
import threading
from pathlib import Path

import jax
import llvmlite
import llvmlite.binding as llvm
import numba
import platformdirs

from mamba_scan._source import source_digest
from mamba_scan.targets.cpu import handler
from mamba_scan.targets.cpu.machine import Machine
from mamba_scan.targets.cpu.plan import Plan

_lock = threading.Lock()
_loaded: set[str] = set()


def custom_call_target(plan: Plan, machine: Machine) -> str:
    """The name under which XLA finds this plan's kernel.

    The name stands for all that the code depends on, so a program from a compilation cache can
    never reach a kernel that was built for other buffers or another processor.
    """
    source = source_digest(type(plan).__module__, __name__)
    identity = f"{plan} {machine} {llvmlite.__version__} {source}"
    name = f"mamba_scan_{plan.name}_{hashlib.sha256(identity.encode()).hexdigest()[:20]}"
    with _lock:
        if name not in _loaded:
            _register(name, _machine_code(name, plan, machine), machine)
            _loaded.add(name)
    return name


def _machine_code(name: str, plan: Plan, machine: Machine) -> bytes:
    def seal(code: bytes) -> bytes:
        return hashlib.sha256(name.encode() + code).digest()

    folder = Path(numba.config.CACHE_DIR or platformdirs.user_cache_dir(), "mamba_scan")
    path, seal_size = folder / f"{name}.o", hashlib.sha256().digest_size
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[-seal_size:] == seal(stored[:-seal_size]):
            return stored[:-seal_size]
    code = machine.compile(handler.build(plan))
    # A reader that meets half a file finds its seal broken, so this need not be atomic.
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        path.write_bytes(code + seal(code))
    return code


def _register(name: str, code: bytes, machine: Machine) -> None:
    # JITLink keeps code and constants together, as the small code model needs; MCJIT may not.
    linker = llvm.create_lljit_compiler(machine.target(), use_jit_link=True)
    contents = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    library = contents.export_symbol(handler.ENTRY).link(linker, name)
    entry = ctypes.c_void_p(library[handler.ENTRY])
    # XLA's threads may still be in this code while Python exits, so it is never unloaded.
    library.detach()
    linker.detach()
    jax.devices("cpu")  # a handler that XLA refuses before this has started would stop it starting
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(entry), platform="cpu")
