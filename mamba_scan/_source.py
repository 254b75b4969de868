"""A digest of the source that a kernel comes from, for the keys of caches."""

import functools
import hashlib
import re
import sys
from pathlib import Path

_PARENT = Path(__file__).parents[1]
_IMPORT = re.compile(r"^ *from (mamba_scan[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


@functools.cache
def source_digest(*modules: str) -> str:
    """Of these modules, and of all in this package that they import, directly or not."""
    sources: dict[str, str] = {}
    waiting = list(modules)
    while waiting:
        if (name := waiting.pop()) in sources or not (path := _find(name)):
            continue
        sources[name] = path.read_text("utf-8")
        for parent, members in _IMPORT.findall(sources[name]):
            waiting += [parent, *(f"{parent}.{member}" for member in re.findall(r"\w+", members))]
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()


def _find(module: str) -> Path | None:
    base = _PARENT.joinpath(*module.split("."))
    loaded = getattr(sys.modules.get(module), "__file__", None)
    paths = [Path(loaded)] if loaded else [base.with_suffix(".py"), base / "__init__.py"]
    return next(filter(Path.is_file, paths), None)
