"""Paths as users type them."""

import os
from pathlib import Path


def user_path(path: str | os.PathLike[str]) -> Path:
    """With a leading ~ expanded. `Path.expanduser` would raise on a file called "~talk.mp3"."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
