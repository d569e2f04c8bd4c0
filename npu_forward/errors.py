"""The errors that users see. Each message is one line that names the cause and, if there is one, the cure."""

from typing import TYPE_CHECKING, override

if TYPE_CHECKING:
    from pydantic import ValidationError


class ForwardError(Exception):
    """Base of every failure that is not a bug."""


class InputError(ForwardError, ValueError):
    """A prompt, option or variable cannot be used."""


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


def first_problem(error: "ValidationError") -> str:
    """Pydantic's first complaint as 'field: reason'."""
    problem = error.errors()[0]
    field = ".".join(str(part) for part in problem["loc"])
    reason = problem["msg"].removeprefix("Value error, ")
    return f"{field}: {reason}" if field else reason
