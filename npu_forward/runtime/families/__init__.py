"""Model families: each reads its config.json into the one `Decoder` description that the forward pass follows."""

from typing import Any

from pydantic import ValidationError

from npu_forward.errors import ModelError, first_problem
from npu_forward.runtime.families.decoder import Decoder

# What each family's architecture fixes, whatever its config says.
_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen2": {"qkv_bias": True, "attention_bias": False, "mlp_bias": False},
}


def describe(config: dict[str, Any]) -> Decoder:
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in _FAMILIES:
        raise ModelError(f"the architecture {model_type!r} is not supported; these are: {', '.join(_FAMILIES)}")
    try:
        return Decoder.model_validate(config | _FAMILIES[model_type])
    except ValidationError as error:
        raise ModelError(f"config.json cannot be used: {first_problem(error)}") from None
