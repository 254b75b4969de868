"""The parts of XLA's C interface for custom calls that the handler uses.

jaxlib ships the header, so before anything relies on these layouts they are compared with it.
"""

import ctypes
import re
from ctypes import c_int32, c_int64
from pathlib import Path
from typing import Any

import jax

from mamba_scan.targets.cpu import emit
from mamba_scan.targets.cpu.emit import Int, IntLike
from mamba_scan.targets.unavailable import Unavailable

MAJOR_VERSION = 0
METADATA_EXTENSION = 1
INVALID_ARGUMENT, RESOURCE_EXHAUSTED = 3, 8
DTYPES = {"bool": 1, "int32": 4, "float16": 10, "float32": 11, "bfloat16": 16}

_FIELDS: dict[str, list[str]] = {}


def struct(fields: str, **types: Any) -> Any:
    """A C struct. Fields are 64-bit words unless `types` says otherwise."""
    members = [(name, types.get(name, c_int64)) for name in fields.split()]
    return type("Struct", (ctypes.Structure,), {"_fields_": members})


def _xla(name: str, fields: str, head: str = "struct_size extension_start", **types: Any) -> Any:
    """The leading fields of XLA_FFI_<name>. Those written with a leading "_" may have any name."""
    _FIELDS[name] = f"{head} {fields}".split()
    return struct(f"{head} {fields}", **types)


Version = _xla(
    "Api_Version", "major_version minor_version", major_version=c_int32, minor_version=c_int32
)
Api = _xla(
    "Api",
    "api_version internal_api Error_Create _0 Error_Destroy _1 _2 _3 _4 _5 _6 _7 _8"
    " ThreadPool_Schedule ThreadPool_NumThreads Future_Create Future_SetAvailable",
    api_version=Version,
)
Buffer = _xla("Buffer", "dtype data rank dims", dtype=c_int32)
CallFrame = _xla(
    "CallFrame",
    "api ctx stage args rets attrs future",
    stage=c_int32,
    args=_xla("Args", "size types args"),
    rets=_xla("Rets", "size types rets"),
    attrs=_xla("Attrs", "size types names attrs"),
)
Metadata = _xla("Metadata", "api_version", head="struct_size", api_version=Version)
MetadataExtension = _xla(
    "Metadata_Extension",
    "extension_base metadata",
    head="",
    extension_base=struct("struct_size type next", type=c_int32),
)
_ARGUMENTS = {
    "Error_Create": _xla("Error_Create_Args", "message errc", errc=c_int32),
    "Error_Destroy": _xla("Error_Destroy_Args", "error"),
    "Future_Create": _xla("Future_Create_Args", "future"),
    "Future_SetAvailable": _xla("Future_SetAvailable_Args", "future"),
    "ThreadPool_NumThreads": _xla("ThreadPool_NumThreads_Args", "ctx num_threads"),
    "ThreadPool_Schedule": _xla("ThreadPool_Schedule_Args", "ctx task data"),
}


class Record:
    """A struct at a traced address."""

    def __init__(self, layout: Any, address: Int) -> None:
        self.layout, self.address = layout, address

    def at(self, field: str) -> Int:
        return self.address + getattr(self.layout, field).offset

    def part(self, field: str) -> "Record":
        return Record(dict(self.layout._fields_)[field], self.at(field))

    def __getitem__(self, field: str) -> Int:
        return emit.load(self.at(field), self._kind(field))

    def __setitem__(self, field: str, value: IntLike) -> None:
        emit.store(self.at(field), value, self._kind(field))

    def _kind(self, field: str) -> Any:
        return emit.I32 if getattr(self.layout, field).size == 4 else emit.I64


def call_api(api: Int, function: str, **fields: IntLike) -> tuple[Int, Record]:
    """Returns the function's result, which for most is an error or zero, and its arguments."""
    size = ctypes.sizeof(_ARGUMENTS[function])
    arguments = Record(_ARGUMENTS[function], emit.stack(size))
    for name, value in {"struct_size": size, **fields}.items():
        arguments[name] = value
    return emit.call_at(Record(Api, api)[function], arguments.address), arguments


def check_header() -> None:
    """Raises `Unavailable` unless this jaxlib lays its structs out as they are above."""
    path = Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h")
    header = re.sub(r"//.*", "", path.read_text()) if path.exists() else ""
    if not re.search(rf"#define XLA_FFI_API_MAJOR {MAJOR_VERSION}\b", header) or not all(
        _declares(header, name, fields) for name, fields in _FIELDS.items()
    ):
        raise Unavailable(
            f"it does not know the custom-call interface of JAX {jax.__version__}. Upgrade "
            "mamba_scan, or run: pip install 'jax<0.13'",
            curable=True,
        )


def _declares(header: str, name: str, fields: list[str]) -> bool:
    body = re.search(rf"struct XLA_FFI_{name} {{(.*?)}}", header, re.DOTALL)
    declared = re.findall(r"(?:XLA_FFI_)?(\w+)\)?;", body[1]) if body else []
    return len(declared) >= len(fields) and all(
        ours.startswith("_") or ours == theirs
        for ours, theirs in zip(fields, declared, strict=False)
    )
