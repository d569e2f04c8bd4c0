"""Model families: each reads its config.json into the one `DecoderConfig` description that the forward pass follows."""

from pydantic import ValidationError

from npu_forward.errors import ModelError, first_problem
from npu_forward.runtime.models.decoder.families.architectures import ARCHITECTURES, COMMON, Config
from npu_forward.runtime.models.decoder.families.config import DecoderConfig


def describe(config: Config) -> DecoderConfig:
    quantisation = config.get("quantization_config")
    if config.get("model_type") == "gemma3" and isinstance(config.get("text_config"), dict):
        config = config["text_config"] | {"model_type": "gemma3_text"}  # without its vision tower
    model_type = config.get("model_type")
    architecture = ARCHITECTURES.get(model_type) if isinstance(model_type, str) else None
    if quantisation:
        _check_quantisation(quantisation, architecture.quant_method if architecture else None)
    if architecture is None:
        raise ModelError(f"the architecture {model_type!r} is not supported; these are: {', '.join(ARCHITECTURES)}")

    defaults = COMMON | architecture.reads
    values = {key: config.get(key, default) for key, default in defaults.items()} | architecture.fixes
    try:
        return DecoderConfig.model_validate({key: value for key, value in values.items() if value is not None})
    except ValidationError as error:
        given = error.errors()[0]["input"]
        named = f", not {given!r}" if isinstance(given, str | int | float) else ""
        raise ModelError(f"the model's config cannot be used: {first_problem(error)}{named}") from None


def _check_quantisation(given: object, supported_method: str | None) -> None:
    method = given.get("quant_method", "an unnamed method") if isinstance(given, dict) else given
    if supported_method is None or method != supported_method:
        raise ModelError(
            f"the checkpoint is quantised with {method} (quantization_config), which is not supported;"
            " import the float checkpoint that it was made from, or a GGUF file"
        )
