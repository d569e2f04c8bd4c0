"""Reads JSON as JavaScript writes it."""

import re
from typing import Any

from pydantic_core import from_json

# These are looked for once every escaped backslash is out of the way.
_LONE_HIGH = re.compile(rb"\\u[dD][89abAB][0-9a-fA-F]{2}(?!\\u[dD][c-fC-F])")
_LONE_LOW = re.compile(rb"\\u(?<!\\u[dD][89abAB]..\\u)[dD][c-fC-F][0-9a-fA-F]{2}")


def read_json(data: bytes) -> Any:
    """Half a surrogate pair, as `slice` leaves one, reads as U+FFFD. Raises ValueError."""
    if b"\\ud" in data or b"\\uD" in data:
        data = data.replace(b"\\\\", b"\\u005c")
        data = _LONE_LOW.sub(rb"\\ufffd", _LONE_HIGH.sub(rb"\\ufffd", data))
    return from_json(data, allow_inf_nan=False)
