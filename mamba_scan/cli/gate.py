"""Check that a faster scan does not change what a model says."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from mamba_scan._files import BadInput, require_writable
from mamba_scan.bench import DTYPES, print_record, read_tokens
from mamba_scan.cli._arguments import add_out, positive, seed


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="a checkpoint's folder, or its hub name")
    parser.add_argument(
        "--implementation", default="default", metavar="SIDE", help="a back end, or module:function"
    )
    parser.add_argument("--dtype", choices=DTYPES, default="float32", help="of the scan's inputs")
    parser.add_argument("--tokens", type=Path, metavar="FILE", help="ids, as .npy or as text")
    parser.add_argument("--max-kl", type=positive, metavar="NATS")
    parser.add_argument("--min-agreement", type=positive, metavar="FRACTION")
    parser.add_argument("--seed", type=seed, default=0)
    add_out(parser)


def run(options: Namespace) -> int:
    try:
        from mamba_scan.bench.gate import TOKENS, gate
        from mamba_scan.models import MambaLM
    except ModuleNotFoundError as error:
        cure = "pip install equinox safetensors huggingface-hub"
        raise BadInput(f"the gate needs {error.name}. Run: {cure}") from None

    if options.out is not None:
        require_writable(Path(options.out), [options.tokens])
    tokens = options.tokens and read_tokens(options.tokens, TOKENS)
    model = MambaLM.from_pretrained(options.model)
    settings = {name: getattr(options, name) for name in ("max_kl", "min_agreement", "seed", "out")}
    record = gate(
        model,
        options.implementation,
        options.dtype,
        tokens,
        name=options.model,
        **settings,
        progress=True,
    )
    print_record(record)
    return 0 if record["status"] == "pass" else 1
