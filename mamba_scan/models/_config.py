from dataclasses import dataclass
from typing import Literal

from mamba_scan._rounding import ceil_div


@dataclass(frozen=True)
class MambaConfig:
    """The fields of Hugging Face's `MambaConfig` that shape the model, with its defaults."""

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

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) is int and value < 1:
                raise ValueError(f"{name} is {value}; expected a positive number.")

    @property
    def channels(self) -> int:
        return self.intermediate_size or self.expand * self.hidden_size

    @property
    def rank(self) -> int:
        return (
            ceil_div(self.hidden_size, 16) if self.time_step_rank == "auto" else self.time_step_rank
        )
