"""Token counts: those that a response reports, and an estimate for when there are none."""

from typing import Any, NamedTuple, Self

_BYTES_PER_TOKEN = 4
_NOT_READ_AS_TEXT = frozenset(
    {"role", "type", "id", "image_url", "audio_url", "video_url", "input_audio", "audio", "file"}
)


class Usage(NamedTuple):
    """The token counts of one request, or a sum of them."""

    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0

    @classmethod
    def of(cls, response: dict[str, Any]) -> Self:
        """Read the counts from the response of any endpoint but /v1/responses."""
        return cls(
            count(response, "prompt_tokens"),
            count(response, "prompt_tokens_details", "cached_tokens"),
            count(response, "completion_tokens"),
            count(response, "completion_tokens_details", "reasoning_tokens"),
        )

    def document(self) -> dict[str, Any]:
        """The counts in the format of OpenAI's batches and responses."""
        return {
            "input_tokens": self.input_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": self.input_tokens + self.output_tokens,
        }


NO_USAGE = Usage()


def count(response: dict[str, Any], *steps: str) -> int:
    """One count from `usage`, or 0.

    The response may come from any server, so any may be missing.
    """
    found = response.get("usage")
    for step in steps:
        found = found.get(step) if isinstance(found, dict) else None
    return found if isinstance(found, int) and 0 < found < 1 << 31 else 0


def estimate(value: Any) -> float:
    """About how many tokens are in the texts and token ids of some JSON. Media are left out."""
    if isinstance(value, str):
        return len(value.encode(errors="replace")) / _BYTES_PER_TOKEN
    if isinstance(value, dict):
        return sum(estimate(item) for key, item in value.items() if key not in _NOT_READ_AS_TEXT)
    if isinstance(value, list):
        return len(value) if value and type(value[0]) is int else sum(map(estimate, value))
    return 0
