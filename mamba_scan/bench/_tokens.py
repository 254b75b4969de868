"""Token ids from a user's file."""

import itertools
import re
from pathlib import Path

import numpy as np

from mamba_scan._files import BadInput, read_bytes

_WORD = re.compile(r'[^\s,;\[\]"]+')


def read_tokens(path: Path, most: int) -> np.ndarray:
    """The first `most` ids, from `.npy`, JSON, or text with spaces, lines or commas."""
    is_array = path.suffix.lower() == ".npy"
    data = b"" if is_array else read_bytes(path)
    try:
        if is_array:  # mapped, so that a corpus of any size will do
            return np.array(np.load(path, mmap_mode="r").flat[:most])
        text = data.decode("utf-8-sig")
    except (ValueError, EOFError, AttributeError) as error:
        raise BadInput(f"{path} is neither UTF-8 text nor a .npy array: {error}") from None
    if re.match(r"[,;\t].*\n0[,;\t]", text):
        raise BadInput(f"{path} starts with a header and row numbers. Save it with only the ids.")
    ids = []
    for word in itertools.islice(_WORD.finditer(text), most):
        if (value := _whole_number(word[0])) is None:
            line = len(text[: word.end()].splitlines())
            raise BadInput(f"{path}, line {line}: {word[0][:20]!r} is not a token id.")
        ids.append(value)
    return np.array(ids, np.int32)


def _whole_number(word: str) -> int | None:
    """Also as `numpy.savetxt` spells it. "1.000" might mean a thousand, and is refused."""
    if not re.fullmatch(r"\d+(\.0|(\.\d+)?[eE]\+?\d+)?", word):
        return None
    return int(value) if (value := float(word)).is_integer() and value < 2**31 else None
