"""Refusing a saved array that a kernel would misread."""

import numpy as np

from embedforest.errors import InputError


def require(condition: object, name: str) -> None:
    if not condition:
        raise InputError(f"{name} doesn't fit the rest of the model")


def check_array(owner: object, name: str, dtype: str, *shape: int | None, within: range | None = None) -> np.ndarray:
    """The owner's array of this name. None in `shape` allows any length."""
    array = getattr(owner, name)
    require(array.dtype == np.dtype(dtype) and array.ndim == len(shape) and array.flags.c_contiguous, name)
    require(all(wanted in (None, found) for wanted, found in zip(shape, array.shape, strict=True)), name)
    if within is not None and array.size:
        require(within.start <= array.min() and array.max() < within.stop, name)
    return array
