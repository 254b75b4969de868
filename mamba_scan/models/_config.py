"""What shapes a model. The fields have the names and defaults that transformers gives them."""

import math
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

import numpy as np

MAX_LAYERS = 1024
MAX_SIZE = 2**24


@dataclass(frozen=True)
class MambaConfig:
    """A Mamba-1 model, Falcon-Mamba included."""

    vocab_size: int = 50280
    hidden_size: int = 768
    num_hidden_layers: int = 32
    state_size: int = 16
    expand: int = 2
    conv_kernel: int = 4
    time_step_rank: int | Literal["auto"] = "auto"
    use_bias: bool = False
    use_conv_bias: bool = True
    layer_norm_epsilon: float = 1e-5
    residual_in_fp32: bool = True
    tie_word_embeddings: bool = True
    intermediate_size: int | None = None
    """The scan's channels; by default `expand * hidden_size`."""
    _: KW_ONLY
    mixer_rms_eps: float | None = None
    """With this epsilon, dt, B and C each pass an RMS norm, as in Falcon-Mamba."""
    mixer_norm_weights: bool = False
    """Whether those three norms have weights, as in Jamba."""
    bos_token_id: int | None = None
    eos_token_id: int | tuple[int, ...] | None = None
    pad_token_id: int | None = None

    def __post_init__(self) -> None:
        _check_numbers(self)
        if self.mixer_norm_weights and self.mixer_rms_eps is None:
            raise ValueError("mixer_norm_weights needs mixer_rms_eps, which turns the norms on.")

    @property
    def channels(self) -> int:
        return self.intermediate_size or self.expand * self.hidden_size

    @property
    def rank(self) -> int:
        auto = math.ceil(self.hidden_size / 16)
        return auto if self.time_step_rank == "auto" else self.time_step_rank


@dataclass(frozen=True)
class Mamba2Config:
    """A Mamba-2 model."""

    vocab_size: int = 32768
    hidden_size: int = 4096
    num_hidden_layers: int = 64
    _: KW_ONLY
    state_size: int = 128
    expand: int = 2
    conv_kernel: int = 4
    head_dim: int = 64
    num_heads: int | None = field(default=None, compare=False)
    """By default `expand * hidden_size / head_dim`, which is the only value that fits."""
    n_groups: int = 8
    time_step_limit: tuple[float, float] = (0.0, math.inf)
    use_bias: bool = False
    use_conv_bias: bool = True
    layer_norm_epsilon: float = 1e-5
    residual_in_fp32: bool = True
    tie_word_embeddings: bool = False
    bos_token_id: int | None = None
    eos_token_id: int | tuple[int, ...] | None = None
    pad_token_id: int | None = None

    def __post_init__(self) -> None:
        _check_numbers(self)
        if self.heads * self.head_dim != self.channels:
            raise ValueError(
                f"num_heads * head_dim is {self.heads} * {self.head_dim}; expected "
                f"expand * hidden_size = {self.channels}."
            )
        if self.heads % self.n_groups:
            raise ValueError(f"n_groups is {self.n_groups}; it must divide the {self.heads} heads.")
        low, high = self.time_step_limit
        if not low <= high:
            raise ValueError(f"time_step_limit is {self.time_step_limit}; expected (low, high).")

    @property
    def channels(self) -> int:
        return self.expand * self.hidden_size

    @property
    def heads(self) -> int:
        return self.num_heads or self.channels // self.head_dim


Config = MambaConfig | Mamba2Config


def _check_numbers(config: Config) -> None:
    for name, value in vars(config).items():
        if isinstance(value, list):  # a config is hashed, as a static part of its model
            object.__setattr__(config, name, tuple(value))
        is_number = isinstance(value, int | float | np.number) and not isinstance(value, bool)
        if not is_number or name.endswith("token_id"):
            continue
        low, high = 1, MAX_LAYERS if name == "num_hidden_layers" else MAX_SIZE
        if "eps" in name:
            low, high = 0, 1
        if not low <= value <= high:
            raise ValueError(f"{name} is {value}; expected a number from {low} to {high:,}.")
