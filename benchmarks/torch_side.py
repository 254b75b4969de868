"""A PyTorch function as a side. Its inputs are laid out its own way before the clock starts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from mamba_scan.bench import Work


@dataclass(frozen=True)
class TorchSide:
    function: Callable[..., Any]
    transposed: tuple[str, ...]
    """The arrays whose last two axes it wants swapped."""

    def prepare(self, work: Work) -> "_TorchProgram":
        return _TorchProgram(self, work)


class _TorchProgram:
    temp_bytes = None

    def __init__(self, side: TorchSide, work: Work) -> None:
        import torch

        self.torch, self.side, self.work = torch, side, work
        self.on_gpu = jax.default_backend() == "gpu"
        self.inputs = {name: self._tensor(name, value) for name, value in work["arrays"].items()}
        self.dy = self.inputs.pop("dy", None)
        for tensor in self.inputs.values():
            tensor.requires_grad_(self.dy is not None)
        self.y = self._forward() if work["mode"] == "bwd" else None

    def run(self, calls: int) -> None:
        for _ in range(calls):
            self._call()
        if self.on_gpu:
            self.torch.cuda.synchronize()

    def outputs(self) -> dict[str, np.ndarray]:
        arrays = self.work["arrays"] | {"y": self.work["arrays"]["x"]}
        found = {}
        for name, tensor in self._call().items():
            value = self._swapped(name, tensor).detach().float().cpu().numpy()
            found[name if name == "y" else "d" + name] = value.astype(arrays[name].dtype)
        return found

    def kernel_ms(self) -> float | None:
        if not self.on_gpu:
            return None
        profiler = self.torch.profiler
        with profiler.profile(activities=[profiler.ProfilerActivity.CUDA]) as profile:
            self.run(1)
        return sum(event.self_device_time_total for event in profile.key_averages()) / 1e3

    def _forward(self) -> Any:
        return self.side.function(**self.inputs, **self.work["switches"])

    def _call(self) -> dict[str, Any]:
        y = self._forward() if self.y is None else self.y
        if self.dy is None:
            return {"y": y}
        leaves, again = list(self.inputs.values()), self.y is not None
        gradients = self.torch.autograd.grad(y, leaves, self.dy, retain_graph=again)
        return ({} if again else {"y": y}) | dict(zip(self.inputs, gradients, strict=True))

    def _tensor(self, name: str, value: np.ndarray) -> Any:
        tensor = self.torch.tensor(value.astype("float32"))
        tensor = tensor.to("cuda" if self.on_gpu else "cpu", getattr(self.torch, value.dtype.name))
        return self._swapped("y" if name == "dy" else name, tensor).contiguous()

    def _swapped(self, name: str, tensor: Any) -> Any:
        return tensor.mT if name in self.side.transposed else tensor
