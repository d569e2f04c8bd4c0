"""The errors that users see. Each message is one line that names the cause and, if there is one, the cure."""

from typing import TYPE_CHECKING, override

if TYPE_CHECKING:
    from pydantic import BaseModel, ValidationError

_LONGEST_FIELD = 100  # characters; a field's name can come from a request


class ForwardError(Exception):
    """Base of every failure that is not a bug."""


class InputError(ForwardError, ValueError):
    """A prompt, option or variable cannot be used."""

    field: str | None = None  # of the request, where one is to blame


def bad_field(field: str, reason: str) -> InputError:
    error = InputError(f"{field}: {reason}" if field else reason)
    error.field = field or None
    return error


class ContextOverflowError(InputError):
    """A prompt has more tokens than the context holds."""

    def __init__(self, tokens: int | str, context: int) -> None:
        super().__init__(tokens, context)  # as given, so that it can be pickled

    @override
    def __str__(self) -> str:
        tokens, context = self.args
        return f"the prompt has {tokens} tokens, but the context holds {context}"


class ModelError(ForwardError):
    """A checkpoint or pack cannot be found, read or run."""


class LaunchError(ForwardError):
    """A device did not complete a launch. The launch's output is undefined."""


class BatchCheckError(ForwardError):
    """A batched row's logits differ from those of the same row computed alone."""


def validated[Model: BaseModel](model: type[Model], fields: object) -> Model:
    from pydantic import ValidationError  # slow to import, and a caller that has a model has it already

    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise first_problem(error) from None


def first_problem(error: "ValidationError") -> InputError:
    """Pydantic's first complaint, which reads as 'field: reason'."""
    problem = error.errors(include_input=False)[0]
    field = ".".join(str(part) for part in problem["loc"])[:_LONGEST_FIELD]
    return bad_field(field, problem["msg"].removeprefix("Value error, "))
