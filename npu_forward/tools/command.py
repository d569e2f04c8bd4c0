"""What the commands share: options, logging, and how they end."""

import os
import sys
from typing import Annotated, Any, Literal, NoReturn

import structlog
from cyclopts import App, CycloptsError, Group, Parameter
from pydantic import ValidationError

from npu_forward.errors import ForwardError, first_problem
from npu_forward.runtime.options import DeviceOptions, LoadOptions
from npu_forward.tools.interrupts import interruptible

_CLOSED_PIPE = 141  # as a shell reports SIGPIPE
_LOADING = Group("Loading the model")
ModelName = Annotated[
    str, Parameter(name=["--model", "-m"], help="A Hugging Face id, a checkpoint folder, a .gguf file or a pack.")
]
LogFormat = Annotated[Literal["text", "json"], Parameter(help="How logs on stderr are written.")]


class LoadFlags(LoadOptions):
    ctx_size: Annotated[int | None, Parameter(alias="-c")] = LoadOptions.model_fields["ctx_size"]  # type: ignore[assignment]


Loading = Annotated[LoadFlags | None, Parameter(name="*", group=_LOADING)]
DeviceLoading = Annotated[DeviceOptions | None, Parameter(name="*", group=_LOADING)]


def given(options: DeviceOptions | Any) -> dict[str, Any]:
    """The options that the command line set, as keyword arguments."""
    return {} if options is None else dict(options.model_dump(exclude_unset=True))


def new_app(name: str, description: str) -> App:
    return App(
        name=name,
        help=description,
        default_parameter=Parameter(negative=(), json_dict=False, json_list=False),
        version=_version,
    )


def _version() -> str:
    from importlib.metadata import version

    return version("npu-forward")


def configure_logs(log_format: str) -> None:
    if log_format == "json":
        stamp, as_json = structlog.processors.TimeStamper("iso"), structlog.processors.JSONRenderer()
        structlog.configure(
            processors=[structlog.processors.add_log_level, stamp, as_json],
            logger_factory=structlog.PrintLoggerFactory(sys.stderr),
        )


def _fail(message: str, status: int = 1) -> NoReturn:
    from npu_forward.log import logger

    logger().error(" ".join(message.split()))
    sys.exit(status)


def run_app(app: App) -> None:
    """A failure is one line. Ctrl-C and a closed pipe end quietly, with the shell's usual statuses."""
    try:
        command, arguments, _ = app.parse_args(sys.argv[1:], exit_on_error=False, print_error=False)
        configure_logs(arguments.arguments.get("log_format", "text"))
        with interruptible():
            command(*arguments.args, **arguments.kwargs)
            sys.stdout.flush()
    except CycloptsError as error:
        invalid = error.__cause__
        _fail(str(first_problem(invalid) if isinstance(invalid, ValidationError) else error), 2)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes stdout again at exit
        sys.exit(_CLOSED_PIPE)
    except (ForwardError, OSError) as error:
        _fail(str(error))
    except MemoryError as error:
        _fail(f"out of memory: {error}")
