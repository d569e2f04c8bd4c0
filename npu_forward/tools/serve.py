"""forward-serve: an OpenAI-compatible daemon."""

from typing import Annotated

from cyclopts import Group, Parameter

from npu_forward.runtime.options import LoadOptions
from npu_forward.tools.command import Loading, LogFormat, ModelName, given, new_app, run_app
from npu_forward.tools.server.options import API_KEY_VARIABLE, ServeOptions

app = new_app("forward-serve", "Serve a local model over OpenAI's HTTP API.")


class ServeFlags(ServeOptions):
    port: Annotated[int, Parameter(alias="-p")] = ServeOptions.model_fields["port"]  # type: ignore[assignment]
    api_key: Annotated[str | None, Parameter(env_var=API_KEY_VARIABLE, allow_leading_hyphen=True)] = (
        ServeOptions.model_fields["api_key"]  # type: ignore[assignment]
    )


@app.default
def serve(
    *,
    model: ModelName,
    log_format: LogFormat = "text",
    serving: Annotated[ServeFlags | None, Parameter(name="*", group=Group("Serving"))] = None,
    loading: Loading = None,
) -> None:
    from npu_forward.tools.server.daemon import run_daemon

    run_daemon(model, ServeOptions.of(**given(serving)), LoadOptions.of(**given(loading)), log_format)


def main() -> None:
    run_app(app)


if __name__ == "__main__":
    main()
