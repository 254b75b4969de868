"""What is compared. As text, a side is one of:

numba                  an implementation, or "default"
numba@2,16,128         with tiles: their fields in order, for both directions or FORWARD/BACKWARD
numba@table.json       with the tiles of a table file
git:REV, xla@git:REV   the package at a revision of the current repository
module:function        takes the operator's positional arrays, and any options as keywords
"""

import contextlib
import functools
import io
import pkgutil
import re
import subprocess
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, astuple, dataclass, replace
from pathlib import Path
from typing import Any

import jax

from mamba_scan import Explanation, TileConfig
from mamba_scan._files import BadInput
from mamba_scan.bench._cases import DEFAULT_OP, FINAL_STATE, Case, operator_named
from mamba_scan.bench._host import Host, describe, invoke
from mamba_scan.bench._worker import Worker
from mamba_scan.core.choice import IMPLEMENTATIONS, Request, choose, lowering_platform
from mamba_scan.tiles import Table, Tiles, look_up

SideLike = str | TileConfig | Callable[..., Any]


@dataclass(frozen=True)
class Side:
    name: str
    implementation: str | None = None
    config: TileConfig | None = None
    table: Table | None = None
    commit: str | None = None
    function: Any = None
    table_path: Path | None = None
    op: str = DEFAULT_OP

    @classmethod
    def of(cls, side: SideLike, op: str = DEFAULT_OP) -> "Side":
        """Raises `BadInput` for a side that could run no case of the operator."""
        if isinstance(side, TileConfig):
            parsed = cls(
                f"{side.implementation}@{spell(side.forward)}/{spell(side.backward)}",
                side.implementation,
                side,
            )
        elif isinstance(side, str):
            parsed = _parse(side, op)
        else:
            parsed = cls(getattr(side, "__name__", type(side).__name__), function=side)
        parsed = replace(parsed, op=op)
        try:
            parsed.explain(Case.tiny(op))
        except ValueError as error:
            raise BadInput(f"side {parsed.name!r}: {error}") from None
        return parsed

    def explain(self, case: Case) -> Explanation | None:
        """How this revision of the package would serve the case, if that is what the side is."""
        if self.function is not None or self.commit:
            return None
        op, problem, platform = case.operator, case.problem, lowering_platform()
        request = Request.checked(op, self.implementation, self.config, None, None)
        found = choose(op, request, problem, platform)
        if self.table and found.device:
            config, source = look_up(self.table.kind, found.device, problem, self.table)
            return replace(found, config=config, source=source)
        return found

    def target(self, case: Case) -> Any:
        """What `Host.prepare` takes."""
        if self.function is not None:
            return self.function
        if not (self.config or self.table):
            return {"implementation": self.implementation}
        found = self.explain(case)
        if case.mode == "step" or not found:
            raise BadInput("a step takes no tiles")
        return {"config": found.config}

    @functools.cached_property
    def returns_state(self) -> bool:
        """Whether it takes `return_final_state`. A function need not, so it is traced to see."""
        if self.function is None:
            return True
        try:
            work = Case.tiny(self.op).with_options(FINAL_STATE).work()
            found = jax.eval_shape(
                lambda arrays: invoke(self.function, arrays, work), work["arrays"]
            )
        except Exception:
            return False
        return isinstance(found, tuple)

    def facts(self, case: Case) -> dict[str, Any]:
        try:
            found = self.explain(case)
        except ValueError:  # running it will say why
            found = None
        return {
            "side": self.name,
            "implementation": found.implementation if found else self.implementation,
            "commit": self.commit,
            "tiles": asdict(found.config) if found and found.config else None,
            "tiles_source": found and found.source,
        }

    @contextlib.contextmanager
    def host(self) -> Iterator[Any]:
        with contextlib.ExitStack() as stack:
            host: Host | Worker = Host()
            if self.commit:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                top = git("rev-parse", "--show-toplevel").decode().strip()
                archive = git("-C", top, "archive", "--format=zip", self.commit, "mamba_scan")
                zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
                host = Worker(folder)
            yield stack.enter_context(contextlib.closing(host))


def files_read(sides: Iterable[Side], cases: Iterable[Case] = ()) -> list[str | Path | None]:
    return [*(side.table_path for side in sides), *(case.inputs for case in cases)]


def spell(tiles: Tiles) -> str:
    return ",".join(map(str, astuple(tiles)))


def git(*arguments: str) -> bytes:
    try:
        return subprocess.run(["git", *arguments], capture_output=True, check=True).stdout
    except subprocess.CalledProcessError as error:
        raise BadInput(f"git {' '.join(arguments)}: {error.stderr.decode().strip()}") from None
    except OSError as error:
        raise BadInput(f"git: {error.strerror}") from None


def _parse(text: str, op: str) -> Side:
    name, _, detail = ("default@" + text if text.startswith("git:") else text).partition("@")
    if ":" in name:
        try:
            function = pkgutil.resolve_name(text)
        except Exception as error:
            raise BadInput(f"side {text!r} cannot be imported: {describe(error)}") from None
        if not (callable(function) or hasattr(function, "prepare")):
            raise BadInput(f"side {text!r} is a {type(function).__name__}; expected a function.")
        return Side(text, function=function)
    if name not in ("default", *IMPLEMENTATIONS):
        raise BadInput(
            f"side {text!r} is unknown; expected default, {', '.join(IMPLEMENTATIONS)}, "
            "module:function or git:REVISION."
        )
    implementation = None if name == "default" else name
    if detail.startswith("git:"):
        revision = detail.removeprefix("git:") + "^{commit}"
        commit = git("rev-parse", "--verify", "--end-of-options", revision).decode().strip()
        return Side(text, implementation, commit=commit)
    if not detail:
        return Side(text, implementation)
    if not (kernels := operator_named(op).kernels_for(name)):
        tiled = ", ".join(each.tiles.implementation for each in operator_named(op).kernels)
        raise BadInput(f"side {text!r}: for {op}, only {tiled} take tiles.")
    if not re.fullmatch(r"[\d,]+(/[\d,]+)?", detail):
        path = Path(detail).expanduser()
        return Side(text, name, table=Table.read(path, [kernels.tiles]), table_path=path)
    try:
        parts = [kernels.tiles(*map(int, part.split(","))) for part in detail.split("/")]
    except (TypeError, ValueError) as error:
        raise BadInput(f"side {text!r}: {error}") from None
    return Side(text, name, TileConfig(name, parts[0], parts[-1]))
