"""The environment variables, typed."""

from pathlib import Path
from typing import Literal

from platformdirs import user_cache_path
from pydantic import Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from npu_forward.errors import InputError, first_problem


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_ignore_empty=True, case_sensitive=True, frozen=True)

    home: Path = Field(default=user_cache_path("npu-forward"), alias="NPU_FORWARD_HOME")
    prefill_split: Literal["0", "1"] | None = Field(default=None, alias="NPU_PREFILL_SPLIT")
    share: float | None = Field(default=None, alias="NPU_SHARE", ge=0, lt=1)  # of each launch, for the device
    batch_check: Literal["0", "1"] = Field(default="0", alias="NPU_BATCH_CHECK")

    @property
    def forced_split(self) -> bool | None:
        """True to always split, False to keep the wide launch, None to decide by cost."""
        return None if self.prefill_split is None else self.prefill_split == "1"


def read_settings() -> Settings:
    try:
        return Settings()
    except ValidationError as error:
        raise InputError(f"{first_problem(error)}, or unset") from None
