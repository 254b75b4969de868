"""Print or plot saved records."""

import importlib.util
from argparse import ArgumentParser, Namespace
from pathlib import Path

from mamba_scan._files import BadInput, require_writable
from mamba_scan.bench import markdown, print_record, read_record


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE")
    parser.add_argument("--markdown", action="store_true", help="print the tables as Markdown")
    parser.add_argument("--plot", metavar="PNG", help="draw the timings too")


def run(options: Namespace) -> int:
    if options.plot and not options.plot.lower().endswith((".png", ".svg", ".pdf")):
        raise BadInput(f"--plot is {options.plot!r}; expected a .png, .svg or .pdf file.")
    if options.plot and not importlib.util.find_spec("matplotlib"):
        raise BadInput("--plot needs matplotlib. Run: pip install matplotlib")
    if options.plot:
        require_writable(Path(options.plot), options.files)
    records = [read_record(path) for path in options.files]
    for record in records:
        if options.markdown:
            print(markdown(record), end="\n\n")
        else:
            print_record(record)
    if options.plot:
        from mamba_scan.bench.plot import plot

        plot(records, options.plot)
    return 0
