"""Where the installed commands start. Nothing slow is imported until Ctrl-C has been taken care of."""

from collections.abc import Callable
from importlib import import_module

from npu_forward.tools.imports import lasting_imports
from npu_forward.tools.interrupts import exit_at_once_on_interrupt


def _command(module: str) -> Callable[[], None]:
    def main() -> None:
        exit_at_once_on_interrupt()
        with lasting_imports():
            command = import_module(f"{__package__}.{module}")
        command.main()

    return main


run = _command("run")
serve = _command("serve")
kit = _command("kit.__main__")
transcribe = _command("transcribe")
