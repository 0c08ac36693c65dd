"""The settings of each type of engine."""

from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, SecretStr, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema

from queue_service.base.validation import Document
from queue_service.settings.durations import Delay, Seconds

Text = Annotated[str, Field(min_length=1)]

# These flags would hide the server from the engine, or expose it to other clients.
RESERVED_VLLM_ARGS = (
    *("model", "served_model_name", "uds", "host", "port", "api_key", "headless"),
    *("grpc", "grpc_port", "data_parallel_multi_port_external_lb", "ssl_keyfile", "ssl_certfile"),
)
PROMPT_LOGGING_VLLM_ARGS = ("enable_log_requests", "enable_log_outputs")

_SWITCH_WORDS = {"yes": True, "on": True, "no": False, "off": False}


def parse_switches(value: Any) -> Any:
    """Convert yes, no, on and off to booleans in untyped values, except inside lists."""
    if isinstance(value, dict):
        return {key: parse_switches(each) for key, each in value.items()}
    return _SWITCH_WORDS.get(value.lower(), value) if isinstance(value, str) else value


class HttpSettings(Document):
    """Limits on a reply from an OpenAI-compatible server."""

    stall_seconds: Seconds = 600
    """The longest wait for a reply or its next event, including time in the server's queue."""
    max_response_bytes: int = Field(256 << 20, ge=1)
    """The size limit of one reply, in bytes as streamed."""


class VllmSettings(HttpSettings):
    """Runs `vllm serve` as a child process of the replica."""

    type: Literal["vllm"]
    """Selects this engine."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Flags for `vllm serve`. `true` becomes `--flag`, `false` becomes `--no-flag`, a list becomes
    several values and a mapping becomes JSON. Flags that change how the server is reached (such as
    `port`) or that log requests are rejected."""
    command: list[Text] | None = Field(None, min_length=1)
    """The path or argument list that starts vLLM. If unset, `vllm` next to Python or on `PATH`."""
    start_timeout_seconds: Seconds = 3600
    """The time allowed for downloading and loading the weights."""

    @field_validator("command", mode="before")
    @classmethod
    def _wrap_in_list(cls, command: Any) -> Any:
        return [command] if isinstance(command, str) else command

    @field_validator("args")
    @classmethod
    def _check_args(cls, args: dict[str, Any]) -> dict[str, Any]:
        flags = {k.lstrip("-").replace("-", "_"): parse_switches(v) for k, v in args.items()}
        for name in RESERVED_VLLM_ARGS:
            if name in flags:
                raise ValueError(f"the service sets vLLM's {name!r} itself: remove it")
        for name in PROMPT_LOGGING_VLLM_ARGS:
            if flags.get(name):
                raise ValueError(f"vLLM's {name!r} would put tenants' text in the log: remove it")
        return flags


class OpenAISettings(HttpSettings):
    """Sends requests to an OpenAI-compatible server that is already running."""

    type: Literal["openai"]
    """Selects this engine."""
    base_url: str
    """The server's URL, up to and including `/v1`. Redirects and proxy variables are ignored."""
    api_key: SecretStr | None = None
    """Sent as a bearer token, and never shown in errors."""
    cache_salt: bool | None = None
    """Send a per-tenant `cache_salt`, which some servers reject. If unset, only vLLM gets one."""
    resume: bool = True
    """If the server is vLLM, ask for token ids and resume from checkpoints. Presence and frequency
    penalties then default to 0. Turn this and `cache_salt` off behind a gateway that rejects vLLM's
    fields."""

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
            raise ValueError(
                "must not contain a user or password, because errors show it: use `api_key`"
            )
        return url.rstrip("/")

    @field_validator("api_key")
    @classmethod
    def _check_key(cls, key: SecretStr | None) -> SecretStr | None:
        # A key that was read from a file ends in a newline, which is not valid in a header.
        text = key.get_secret_value().strip() if key else ""
        if not (text.isascii() and text.isprintable()):
            raise ValueError("must be one line of ASCII")
        return SecretStr(text) if text else None


class TransformersArgs(Document):
    """Options of the `transformers` engine."""

    slots: int = Field(16, ge=1, le=256)
    """The number of requests that run at once."""
    cache_tokens: int = Field(8192, ge=512)
    """The size of the KV cache, which also limits the context. When it is full, some requests wait
    and are recomputed."""
    threads: int | None = Field(None, ge=1, le=1024)
    """The number of torch threads. If unset, the usable physical cores minus one, up to 8."""
    prefix_cache: bool = True
    """Reuse the work on shared prompt prefixes, within each tenant."""


class TransformersSettings(Document):
    """Runs the model in the replica's process, with transformers' continuous batching."""

    type: Literal["transformers"]
    """Selects this engine."""
    args: TransformersArgs = TransformersArgs()
    """The engine's options."""


class SimulatedFaults(Document):
    """Faults that tests inject. A marker affects every attempt whose prompt contains it."""

    kill_marker: Text | None = None
    """Kills the engine."""
    stall_marker: Text | None = None
    """Leaves the engine alive, but no attempt generates another token."""
    exit_marker: Text | None = None
    """Ends the engine's process at once, with status 139."""
    dies_always: bool = False
    """The engine starts normally, and dies on every attempt."""
    passing_marker: Text | None = None
    """Raises a transient error."""
    passing_times: int | None = Field(None, ge=1)
    """How often `passing_marker` acts in one engine's lifetime. If unset, always."""
    start_error: Text | None = None
    """Every start fails with this message."""


class SimulatedServer(Document):
    """Options that apply only to the simulated engine's HTTP server."""

    metrics: bool = True
    """Serve `/metrics`."""
    max_requests: int | None = Field(None, ge=1)
    """Reply 429 above this many concurrent requests."""
    retry_after: int | None = Field(None, ge=0)
    """The `Retry-After` of those replies, in whole seconds."""


class SimulatedArgs(Document):
    """Options of the `simulated` engine."""

    slots: int = Field(64, ge=1)
    """The number of requests that run at once. The others wait in order."""
    token_seconds: Delay = 0.01
    """The time to generate one token."""
    batch_token_seconds: Delay = 0
    """The time added to each step for each running request. With this or `kv_tokens`, requests run
    in shared steps as in vLLM, so reading a prompt delays the whole batch."""
    prefill_token_seconds: Delay | None = None
    """The time to read one uncached prompt token. If unset, `token_seconds` / 200."""
    step_tokens: int = Field(8192, ge=1)
    """The most tokens in a shared step, as vLLM's `max_num_batched_tokens`. A longer prompt is read
    over several steps."""
    delta_seconds: Delay = 0.1
    """How often new tokens are delivered, after the first."""
    start_seconds: Delay = 0
    """The time that the engine takes to start."""
    context_tokens: int = Field(131_072, ge=2)
    """The context length."""
    cache_tokens: int = Field(1_000_000, ge=0)
    """The size of the prefix cache. Tenants don't share its blocks of 16 tokens. With
    `kv_tokens`, it is also limited to the space that running requests leave free."""
    kv_tokens: int | None = Field(None, ge=2)
    """The size of the KV cache, which also limits the context. Running requests share the blocks
    of a common prefix. When it is full, the newest request is preempted. If unset, unlimited."""
    min_output_tokens: int = Field(8, ge=1)
    """The shortest natural answer. Lengths are log-uniform up to `max_output_tokens`."""
    max_output_tokens: int = Field(256, ge=1)
    """The longest natural answer."""
    # These three are only for tests. SkipJsonSchema keeps them out of the users' reference.
    trace_folder: SkipJsonSchema[Text | None] = None
    """Each process appends a line per delta to `PID.tsv` in this folder, unbuffered: Unix time, the
    first 16 hex digits of the prompt's SHA-256, the first token's index and the end index."""
    faults: SkipJsonSchema[SimulatedFaults] = SimulatedFaults()
    """Faults to inject."""
    server: SkipJsonSchema[SimulatedServer] = SimulatedServer()
    """Options of the HTTP server."""

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.min_output_tokens > self.max_output_tokens:
            raise ValueError("min_output_tokens is above max_output_tokens")
        return self

    @property
    def longest_request(self) -> int:
        """The most tokens in a request. One larger than the KV cache could never finish."""
        return min(self.context_tokens, self.kv_tokens or self.context_tokens)


class SimulatedSettings(Document):
    """Generates made-up words without a model, for tests and benchmarks."""

    type: Literal["simulated"]
    """Selects this engine."""
    args: SimulatedArgs = SimulatedArgs()
    """The engine's options."""


EngineSettings = Annotated[
    VllmSettings | OpenAISettings | TransformersSettings | SimulatedSettings,
    Field(discriminator="type"),
]
