"""The table of model kinds. Nothing else tells one kind from another."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any, NamedTuple

from npu_forward.errors import ModelError
from npu_forward.packs.format.pack import Pack
from npu_forward.runtime.tasks import Task
from npu_forward.weight_formats import WeightType


class ModelKind(NamedTuple):
    """Its functions are named and not imported, so that opening one kind loads no code of the others'."""

    task: Task
    model_types: tuple[str, ...] | None  # as config.json has them. None takes all the rest.
    used_by: str  # the command
    describer: str  # (config): its description, or a ModelError
    converter: str  # (checkpoint, writer, team, weights, text): writes the tensors, and returns the calibration
    opener: str  # (pack, lease, …): the model. What else it takes and what it offers depend on the task alone
    only_weight_type: WeightType | None = None  # None if it can be imported as any

    @property
    def describe(self) -> Callable[[dict[str, Any]], object]:
        return _function(self.describer)

    @property
    def convert(self) -> Callable[..., Any]:
        return _function(self.converter)

    @property
    def open(self) -> Callable[..., Any]:
        return _function(self.opener)


KINDS = [
    ModelKind(
        task=Task.TRANSCRIBE,
        model_types=("whisper",),
        used_by="npu-transcribe",
        describer="whisper.config:describe",
        converter="whisper.convert:convert",
        opener="whisper.model:WhisperModel",
        only_weight_type="int8",
    ),
    ModelKind(
        task=Task.GENERATE,
        model_types=None,
        used_by="npu-run",
        describer="decoder.families:describe",
        converter="decoder.calibration.convert:convert",
        opener="decoder.forward:ForwardPass",
    ),
]


def _function(name: str) -> Callable[..., Any]:
    function: Callable[..., Any] = resolve_name(f"{__package__}.{name}")
    return function


def kind_of(config: dict[str, Any]) -> ModelKind:
    return next(kind for kind in KINDS if kind.model_types is None or config.get("model_type") in kind.model_types)


def kind_for(pack: Pack, task: Task) -> ModelKind:
    """The pack's kind, which must do this task."""
    kind = kind_of(pack.manifest.config)
    if kind.task is not task:
        raise ModelError(f"{kind.task.refusal(pack.manifest.source.name, task)}; use {kind.used_by}")
    return kind
