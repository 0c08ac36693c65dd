"""The settings of each type of engine."""

from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, SecretStr, field_validator, model_validator

from queue_service.base.validation import Document
from queue_service.settings.durations import Delay, Seconds

Text = Annotated[str, Field(min_length=1)]

# With any of these, the engine could not reach the server, or others could.
RESERVED_VLLM_ARGS = (
    *("model", "served_model_name", "uds", "host", "port", "api_key", "headless"),
    *("grpc", "grpc_port", "data_parallel_multi_port_external_lb", "ssl_keyfile", "ssl_certfile"),
)
PROMPT_LOGGING_VLLM_ARGS = ("enable_log_requests", "enable_log_outputs")

_SWITCH_WORDS = {"yes": True, "on": True, "no": False, "off": False}


def parse_switches(value: Any) -> Any:
    """Make booleans of yes, no, on and off, where no schema does. In a list they stay words."""
    if isinstance(value, dict):
        return {key: parse_switches(each) for key, each in value.items()}
    return _SWITCH_WORDS.get(value.lower(), value) if isinstance(value, str) else value


class HttpSettings(Document):
    """The bounds on a reply from an OpenAI-compatible server."""

    stall_seconds: Seconds = 600
    max_response_bytes: int = Field(256 << 20, ge=1)


class VllmSettings(HttpSettings):
    type: Literal["vllm"]
    args: dict[str, Any] = Field(default_factory=dict)
    command: list[Text] | None = Field(None, min_length=1)
    start_timeout_seconds: Seconds = 3600

    @field_validator("command", mode="before")
    @classmethod
    def _take_one_word(cls, command: Any) -> Any:
        return [command] if isinstance(command, str) else command

    @field_validator("args")
    @classmethod
    def _check_args(cls, args: dict[str, Any]) -> dict[str, Any]:
        spelt = {k.lstrip("-").replace("-", "_"): parse_switches(v) for k, v in args.items()}
        for name in RESERVED_VLLM_ARGS:
            if name in spelt:
                raise ValueError(f"the service decides vLLM's {name!r} itself: remove it")
        for name in PROMPT_LOGGING_VLLM_ARGS:
            if spelt.get(name):
                raise ValueError(f"vLLM's {name!r} would put tenants' text in the log: remove it")
        return spelt


class OpenAISettings(HttpSettings):
    type: Literal["openai"]
    base_url: str
    api_key: SecretStr | None = None
    cache_salt: bool | None = None
    resume: bool = True

    @field_validator("base_url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        try:
            parts = urlsplit(url)
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable or parts.query or parts.fragment:
            raise ValueError("must be an address such as http://127.0.0.1:8000/v1")
        if "@" in parts.netloc:
            raise ValueError("must hold no user or password, since errors show it: use `api_key`")
        return url.rstrip("/")

    @field_validator("api_key")
    @classmethod
    def _check_key(cls, key: SecretStr | None) -> SecretStr | None:
        # A key that was read from a file ends in a newline, which no header can hold.
        text = key.get_secret_value().strip() if key else ""
        if not (text.isascii() and text.isprintable()):
            raise ValueError("must be one line of ASCII")
        return SecretStr(text) if text else None


class TransformersArgs(Document):
    slots: int = Field(16, ge=1, le=256)
    cache_tokens: int = Field(8192, ge=512)
    threads: int | None = Field(None, ge=1, le=1024)
    prefix_cache: bool = False


class TransformersSettings(Document):
    type: Literal["transformers"]
    args: TransformersArgs = TransformersArgs()


class SimulatedFaults(Document):
    """Faults for tests to call up. A marker acts on each attempt whose prompt holds it."""

    kill_marker: Text | None = None
    stall_marker: Text | None = None
    exit_marker: Text | None = None
    dies_always: bool = False
    passing_marker: Text | None = None
    passing_times: int | None = Field(None, ge=1)
    start_error: Text | None = None


class SimulatedServer(Document):
    """For the simulated engine's HTTP server alone."""

    metrics: bool = True
    max_requests: int | None = Field(None, ge=1)
    retry_after: int | None = Field(None, ge=0)


class SimulatedArgs(Document):
    slots: int = Field(64, ge=1)
    token_seconds: Delay = 0.01
    batch_token_seconds: Delay = 0
    prefill_token_seconds: Delay | None = None
    delta_seconds: Delay = 0.1
    start_seconds: Delay = 0
    context_tokens: int = Field(131_072, ge=2)
    cache_tokens: int = Field(1_000_000, ge=0)
    kv_tokens: int | None = Field(None, ge=2)
    min_output_tokens: int = Field(8, ge=1)
    max_output_tokens: int = Field(256, ge=1)
    trace_folder: Text | None = None
    faults: SimulatedFaults = SimulatedFaults()
    server: SimulatedServer = SimulatedServer()

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.min_output_tokens > self.max_output_tokens:
            raise ValueError("min_output_tokens is above max_output_tokens")
        return self

    @property
    def longest_request(self) -> int:
        """In tokens. One that the cache can't hold alone would never end."""
        return min(self.context_tokens, self.kv_tokens or self.context_tokens)


class SimulatedSettings(Document):
    type: Literal["simulated"]
    args: SimulatedArgs = SimulatedArgs()


EngineSettings = Annotated[
    VllmSettings | OpenAISettings | TransformersSettings | SimulatedSettings,
    Field(discriminator="type"),
]
