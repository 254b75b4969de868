"""Errors that speak of the caller's own arguments."""

from jax import Array


def expect(name: str, value: Array, expected: str, holds: bool) -> None:
    if not holds:
        raise ValueError(f"{name} has shape {value.shape}; expected {expected}.")


def expect_shapes(shape: tuple[int, ...], **arrays: Array | None) -> None:
    for name, value in arrays.items():
        if value is not None:
            expect(name, value, str(shape), value.shape == shape)
