"""The settings of each type of engine."""

from typing import Annotated, Any, Literal

from pydantic import Field, SecretStr

from queue_service.validation import Document


class VllmSettings(Document):
    type: Literal["vllm"]
    args: dict[str, Any] = Field(default_factory=dict)


class OpenAISettings(Document):
    type: Literal["openai"]
    base_url: str
    api_key: SecretStr | None = None


class TransformersSettings(Document):
    type: Literal["transformers"]


class SimulatedArgs(Document):
    slots: int = Field(64, ge=1)
    token_seconds: float = Field(0.01, ge=0)


class SimulatedSettings(Document):
    type: Literal["simulated"]
    args: SimulatedArgs = SimulatedArgs()


EngineSettings = Annotated[
    VllmSettings | OpenAISettings | TransformersSettings | SimulatedSettings,
    Field(discriminator="type"),
]
