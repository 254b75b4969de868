"""What Mamba's blocks share: a projection, a short convolution, a scan, and a projection back."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from mamba_scan import causal_conv1d, causal_conv1d_step
from mamba_scan.models import _documents
from mamba_scan.models._arguments import Packing, check_packing
from mamba_scan.models._arithmetic import project, promoted

Scan = Callable[..., Any]


class MixerState(NamedTuple):
    """All that a block keeps of the tokens so far. The first axis has an entry a sequence."""

    history: Array
    """[B, conv_kernel - 1, channels]: the convolution's latest inputs."""
    scan: Array
    """[B, S, D] for Mamba-1, and [B, S, H, P] for Mamba-2."""
    document: Array | None = None
    """The last of the `segment_ids`, encoded. Zeros say that there has been none."""


class Mixer(eqx.Module):
    in_proj: eqx.AbstractVar[eqx.nn.Linear]
    conv1d: eqx.AbstractVar[eqx.nn.Linear]
    out_proj: eqx.AbstractVar[eqx.nn.Linear]

    def __call__(self, inputs: Array, **options: Any) -> Array:
        """Takes the keywords of `prefill`."""
        return self.prefill(inputs, **options)[0]

    def prefill(
        self,
        inputs: Array,
        state: MixerState | None = None,
        *,
        segment_ids: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        slots: ArrayLike | None = None,
        reverse: bool = False,
        implementation: str | None = None,
        scan: Scan | None = None,
    ) -> tuple[Array, MixerState]:
        """Maps `[B, L, hidden_size]` to the same, and returns the state to carry on from.

        The keywords mean what they do to `compute_mamba_scan`, and apply to the convolution too.
        `scan` is a function to call in place of the block's own scan.
        """
        self._check_inputs(inputs, "B, L")
        packing = check_packing(inputs.shape[:-1], segment_ids, mask, slots)
        self.check_state(state, packing, inputs.shape[:-1])
        return self.mix(
            inputs, state, packing, reverse=reverse, implementation=implementation, scan=scan
        )

    def step(
        self,
        inputs: Array,
        state: MixerState,
        *,
        slots: ArrayLike | None = None,
        implementation: str | None = None,
    ) -> tuple[Array, MixerState]:
        """Like `prefill`, for one token a row: `inputs` is `[B, hidden_size]`."""
        self._check_inputs(inputs, "B")
        packing = check_packing(inputs.shape[:-1], slots=slots)
        self.check_state(state, packing, inputs.shape[:-1])
        return self.mix(inputs, state, packing, implementation=implementation)

    def init_state(self, n: int) -> MixerState:
        """The state of `n` sequences that have not begun."""
        history, scan = self._state_shapes(n)
        dtype = self.in_proj.weight.dtype
        return MixerState(
            jnp.zeros(history, dtype),
            jnp.zeros(scan, promoted(dtype, jnp.float32)),
            _documents.no_document(n),
        )

    def check_state(self, state: Any, packing: Packing, tokens: tuple[int, ...]) -> None:
        """Whether `state` suits tokens of this shape, `[B, L]` or `[B]`."""
        if state is None and packing.slots is not None:
            raise ValueError("slots needs states, the pool whose entries it names.")
        if state is None and len(tokens) == 2:
            return
        if not isinstance(state, MixerState):
            raise TypeError(f"state is a {type(state).__name__}; expected a MixerState.")
        entries = tokens[0] if packing.slots is None else len(state.scan)
        found, expected = (state.history.shape, state.scan.shape), self._state_shapes(entries)
        if found != expected:
            raise ValueError(f"the states have shapes {found}; expected {expected}.")

    def mix(
        self,
        inputs: Array,
        state: MixerState | None,
        packing: Packing,
        *,
        reverse: bool = False,
        implementation: str | None = None,
        scan: Scan | None = None,
    ) -> tuple[Array, MixerState]:
        """`prefill` or `step`, by the axes of `inputs`, once all arguments are checked."""
        one_token = inputs.ndim == 2
        if (live := packing.live) is not None:
            inputs = jnp.where(live[..., None], inputs, 0)
        # A stand-in for the scan need not know the keywords that are not in use.
        chosen = {
            "reverse": reverse or None,
            "implementation": implementation,
            "slots": packing.slots,
        }
        options: dict[str, Any] = {name: v for name, v in chosen.items() if v is not None}

        history, scanned, document = state or (None, None, _documents.no_document(len(inputs)))
        if not one_token:
            options |= {"segment_ids": None, "mask": packing.mask, "return_final_state": True}
        if packing.ids is not None:
            before = _documents.no_document(len(inputs)) if document is None else document
            options["segment_ids"], opening, document = _documents.follow(
                before, packing.ids, packing.mask, reverse
            )
            history, scanned = jax.tree.map(lambda v: _zeroed(v, opening), (history, scanned))

        def run(over_sequence: Scan, step: Scan, carried: Any, *arrays: Any, **more: Any) -> Any:
            if one_token:
                y, after = step(carried, *arrays, **options | more)
            else:
                y, after = over_sequence(*arrays, initial_state=carried, **options | more)
            # A loop can carry only a state that keeps its type.
            return y, after if carried is None else after.astype(carried.dtype)

        projected = project(self.in_proj, inputs)
        x, *bypassing = self._split(projected)
        taps = x, self.conv1d.weight.T, self.conv1d.bias
        # "pallas" has no convolution, so there it gets the default.
        back_end = {"implementation": None} if implementation == "pallas" else {}
        x, history = run(
            causal_conv1d, causal_conv1d_step, history, *taps, activation="silu", **back_end
        )
        arrays, keywords = self._scan_arguments(x, *bypassing)
        own_scan, step = self._operators()
        y, scanned = run(scan or own_scan, step, scanned, *arrays, **keywords)
        outputs = project(self.out_proj, self._finish(y).astype(projected.dtype))
        return outputs, MixerState(history, scanned, document)

    @abc.abstractmethod
    def _operators(self) -> tuple[Scan, Scan]:
        """The scan over a sequence, and its step."""

    @abc.abstractmethod
    def _scan_shape(self) -> tuple[int, ...]:
        """That of one sequence's state."""

    @abc.abstractmethod
    def _split(self, projected: Array) -> tuple[Array, ...]:
        """What the convolution takes, then the parts that go past it."""

    @abc.abstractmethod
    def _scan_arguments(self, convolved: Array, *bypassing: Array) -> tuple[Any, dict[str, Any]]:
        """Its arrays and keywords."""

    def _finish(self, y: Array) -> Array:
        return y

    def _state_shapes(self, n: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        channels, taps = self.conv1d.weight.shape
        return (n, taps - 1, channels), (n, *self._scan_shape())

    def _check_inputs(self, inputs: Array, axes: str) -> None:
        width = self.in_proj.in_features
        if inputs.ndim != len(axes.split()) + 1 or inputs.shape[-1] != width:
            raise ValueError(f"inputs has shape {inputs.shape}; expected [{axes}, {width}].")


def _zeroed(state: Array, rows: Array) -> Array:
    return jnp.where(rows.reshape(-1, *[1] * (state.ndim - 1)), 0, state)
