"""What is compared. As text, a side is one of:

numba                  an implementation, or "default"
numba@2,16,128         with tiles: their fields in order, for both directions or FORWARD/BACKWARD
numba@table.json       with the tiles of a table file
git:REV, xla@git:REV   the package at a revision of the current repository
module:function        takes the six arrays, and any options as keywords
"""

import contextlib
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
from mamba_scan.backends import IMPLEMENTATIONS, Request, choose, lowering_platform
from mamba_scan.bench._cases import Case
from mamba_scan.bench._host import Host, describe, invoke
from mamba_scan.bench._worker import Worker
from mamba_scan.tiles import TILE_TYPES, Table, Tiles, look_up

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

    @classmethod
    def of(cls, side: SideLike) -> "Side":
        """Raises `BadInput` for a side that could run no case at all."""
        if isinstance(side, TileConfig):
            parsed = cls(
                f"{side.implementation}@{spell(side.forward)}/{spell(side.backward)}",
                side.implementation,
                side,
            )
        elif isinstance(side, str):
            parsed = _parse(side)
        else:
            parsed = cls(getattr(side, "__name__", type(side).__name__), function=side)
        try:
            parsed.explain(Case(1, 1, 1, 1))
        except ValueError as error:
            raise BadInput(f"side {parsed.name!r}: {error}") from None
        return parsed

    def explain(self, case: Case) -> Explanation | None:
        """How this revision of the package would serve the case, if that is what the side is."""
        if self.function is not None or self.commit:
            return None
        request, platform = Request(self.implementation, self.config), lowering_platform()
        found = choose(request, case.problem, platform)
        if self.table and found.device:
            config, source = look_up(found.device, case.problem, self.table)
            return replace(
                choose(Request(config.implementation, config), case.problem, platform),
                source=source,
            )
        return found

    def target(self, case: Case) -> Any:
        """What `Host.prepare` takes."""
        if self.function is not None:
            return self.function
        if not (self.config or self.table):
            return {"implementation": self.implementation}
        found = self.explain(case)
        if case.mode == "step" or not found:
            raise BadInput("mamba_step takes no tiles")
        return {"config": found.config}

    def returns_state(self, case: Case) -> bool:
        """Whether it takes `return_final_state`. A function need not, so it is traced to see."""
        if self.function is None:
            return True
        try:
            work = replace(case.with_options("return_final_state"), mode="fwd").work()
            found = jax.eval_shape(
                lambda arrays: invoke(self.function, arrays, work["switches"]), work["arrays"]
            )
        except Exception:
            return False
        return isinstance(found, tuple)

    def facts(self, case: Case) -> dict[str, Any]:
        found = self.explain(case)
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


def _parse(text: str) -> Side:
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
    if name not in TILE_TYPES:
        raise BadInput(f"side {text!r}: only {', '.join(TILE_TYPES)} take tiles.")
    if not re.fullmatch(r"[\d,]+(/[\d,]+)?", detail):
        table = Table.read(path := Path(detail).expanduser())
        if table.implementation != name:
            raise BadInput(f"side {text!r}: that table is for {table.implementation!r}.")
        return Side(text, name, table=table, table_path=path)
    try:
        parts = [TILE_TYPES[name](*map(int, part.split(","))) for part in detail.split("/")]
    except (TypeError, ValueError) as error:
        raise BadInput(f"side {text!r}: {error}") from None
    return Side(text, name, TileConfig(name, parts[0], parts[-1]))
