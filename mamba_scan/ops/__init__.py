"""The operators. One never imports another."""

from mamba_scan.ops.conv.operator import CONV
from mamba_scan.ops.mamba1.operator import MAMBA1
from mamba_scan.ops.mamba2.operator import MAMBA2

OPERATORS = {op.name: op for op in (MAMBA1, MAMBA2, CONV)}
