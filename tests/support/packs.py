"""Helpers for tests of import."""

import json
import tempfile
from pathlib import Path

import numpy as np

from npu_forward import Engine
from npu_forward.packs.format.manifest import read_manifest
from npu_forward.runtime.importing.importer import import_model
from tests.support import tiny


def checksums(model, **options):
    """Of the files that importing `model` makes. Import is deterministic, so equal inputs give equal packs."""
    with tempfile.TemporaryDirectory() as folder:
        files = read_manifest(import_model(model, output=Path(folder, "pack"), **options)).files
    return {name: entry.sha256 for name, entry in files.items()}


def logits_of(model, weights="int8", **options):
    with Engine.load(model, backend="cpu", weights=weights, **options) as engine:
        return engine.logits(tiny.PROMPT)


def error_from_recording(logits, family):
    """A position's error is the distance of its logits from transformers', over their length.

    This is what nine positions in ten stay within. In the rest, rounding may have tipped a router's near tie.
    """
    recorded = np.load(tiny.RECORDED / f"{family}.npy")
    return np.quantile(np.linalg.norm(logits - recorded, axis=1) / np.linalg.norm(recorded, axis=1), 0.9)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
