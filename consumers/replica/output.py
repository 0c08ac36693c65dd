"""Buffer a request's output between checkpoints, and count its tokens."""

import hashlib
import math
import time
from collections.abc import Callable
from typing import Any

import orjson

from queue_service.engines.protocol import Attempt, Checkpoint, Delta
from queue_service.engines.resuming import is_resumable
from queue_service.ledger.queue.checkpoints import TEXT_ONLY, CheckpointWrite, OutputPart
from queue_service.ledger.queue.claims import Claim
from queue_service.protocol import scoring
from queue_service.protocol.usage import Usage, estimate
from queue_service.settings import ModelSettings

_NO_OUTPUT = OutputPart(number=0, model_fingerprint="", text="", token_ids=())
_PROMPT_FIELDS = ("messages", "prompt", "input", "instructions", "suffix", "tools", "functions")


# The engine arguments that change what a model says, and not only how fast.
_SHAPING_ARGS = (
    *("tokenizer", "tokenizer_mode", "tokenizer_revision", "revision", "chat_template"),
    *("default_chat_template_kwargs", "dtype", "quantization", "hf_overrides"),
    *("generation_config", "override_generation_config", "reasoning_parser"),
)


class OutputBuffer:
    """One claim's output. It outlives an attempt, so a rerun on a new engine loses nothing."""

    def __init__(self, claim: Claim, on_stale: Callable[[int], None]) -> None:
        """`on_stale` is called with the claim's token when `is_stale` becomes true."""
        self.claim = claim
        self.tokens = TokenCount(claim)
        self.gaining_since = math.inf
        """When the first token since the last checkpoint came. Streaming saves keep it."""
        self.has_started_over = False
        """Set by `AppendOnlyOutput`, which lasts for one attempt, for the attempts that follow."""
        self._on_stale = on_stale
        saved = claim.checkpoint or _NO_OUTPUT
        self._model_fingerprint, self._last_part = saved.model_fingerprint, saved.number
        self._texts, self._token_ids = [saved.text], list(saved.token_ids)
        self._saved_texts, self._saved_tokens = len(self._texts), len(self._token_ids)
        # Output that generation can't resume from. It is saved only for streaming.
        self._text_only: list[str] = []
        self._is_first, self._is_new_attempt = claim.checkpoint is None, True
        # What the ledger has. A claim doesn't show whether text-only parts follow its checkpoint.
        self._has_checkpoint = bool(saved.token_ids)
        self._may_have_text_only = claim.checkpoint is not None
        self._tokens_at_start = 0
        self._first_gain_at, self._last_gain_at = math.inf, 0.0
        self._is_open = False

    @property
    def seconds_gained(self) -> float:
        """For how long this attempt has made output that the next one would not make again."""
        return max(self._last_gain_at - self._first_gain_at, 0)

    @property
    def can_resume(self) -> bool:
        return self._is_open and not self.has_started_over

    @property
    def has_unsaved_text(self) -> bool:
        return bool(self._text_only) or any(self._texts[self._saved_texts :])

    @property
    def may_have_saved_text(self) -> bool:
        return self._has_checkpoint or self._may_have_text_only

    @property
    def is_stale(self) -> bool:
        """Whether the ledger may still hold abandoned text, which a new stream would be sent."""
        if self._is_new_attempt and self._may_have_text_only:
            return True
        return self._is_first and self._has_checkpoint and not self._spares_checkpoint

    @property
    def _spares_checkpoint(self) -> bool:
        """Whether to keep the old checkpoint: until this attempt has output, it may be needed."""
        return self._has_checkpoint and not (self._texts or self._text_only)

    def begin(self, model_fingerprint: str, *, resumable: bool) -> Checkpoint | None:
        """Start an attempt, and return the checkpoint that it resumes from, if any."""
        if model_fingerprint != self._model_fingerprint or not resumable or not self._token_ids:
            self.restart()
        self._text_only, self._is_new_attempt = [], True
        self._model_fingerprint, self._is_open = model_fingerprint, resumable
        self.tokens.begin(len(self._token_ids))
        self._tokens_at_start, self._first_gain_at = len(self._token_ids), math.inf
        self._tell_if_stale()
        return Checkpoint("".join(self._texts), tuple(self._token_ids)) if self._token_ids else None

    def restart(self) -> None:
        self._texts, self._token_ids, self._text_only = [], [], []
        self._is_first = self._is_new_attempt = True
        self._saved_texts = self._saved_tokens = 0
        self.gaining_since = math.inf
        self._tell_if_stale()

    def add(self, delta: Delta) -> None:
        if delta.token_ids is None:
            self._is_open = False
        if not self._is_open:
            self._text_only += [delta.text] if delta.text else []
        elif delta.text or delta.token_ids:
            self._texts.append(delta.text)
            if delta.token_ids:
                self._token_ids += delta.token_ids
                self._note_tokens(time.monotonic())
        if self._is_first:
            self._tell_if_stale()

    def take_unsaved(self, *, is_watched: bool, is_progress: bool) -> CheckpointWrite:
        """Return the next part, which may be empty. Resumable output precedes text-only output."""
        self._last_part += 1
        is_first = self._is_first and not self._spares_checkpoint
        drops = self._is_new_attempt
        is_behind = len(self._texts) > self._saved_texts
        part = self._take_resumable() if is_behind else self._take_text_only()
        if is_first:
            self._is_first = self._has_checkpoint = False
        if drops:
            self._is_new_attempt = self._may_have_text_only = False
        if is_progress:
            self.gaining_since = math.inf
        self._has_checkpoint |= is_behind
        self._may_have_text_only |= not is_behind and bool(part.text)
        seq, token, used = self.claim.seq, self.claim.token, self.tokens.so_far
        return CheckpointWrite(seq, token, part, is_first, drops, is_watched, is_progress, used)

    def _tell_if_stale(self) -> None:
        if self.is_stale:
            self._on_stale(self.claim.token)

    def _take_resumable(self) -> OutputPart:
        text = "".join(self._texts[self._saved_texts :])
        token_ids = tuple(self._token_ids[self._saved_tokens :])
        self._texts[self._saved_texts :] = [text]
        self._saved_texts, self._saved_tokens = len(self._texts), len(self._token_ids)
        return OutputPart(
            number=self._last_part,
            model_fingerprint=self._model_fingerprint,
            text=text,
            token_ids=token_ids,
        )

    def _take_text_only(self) -> OutputPart:
        text, self._text_only = "".join(self._text_only), []
        return OutputPart(
            number=self._last_part, model_fingerprint=TEXT_ONLY, text=text, token_ids=()
        )

    def _note_tokens(self, now: float) -> None:
        self.gaining_since = min(self.gaining_since, now)
        if len(self._token_ids) > self._tokens_at_start:
            self._first_gain_at, self._last_gain_at = min(self._first_gain_at, now), now


class AppendOnlyOutput:
    """Wraps a buffer for one attempt, so a background response streams at most one answer.

    OpenAI's streams can't retract text, and a resuming client sends only its event count. So an
    attempt that must start over after text was streamed saves no more output, and its result is
    marked, which lets a later stream refuse. Claims need no such mark: a restarted attempt saves no
    checkpoint, so the next replica restarts too.
    """

    def __init__(self, buffer: OutputBuffer, attempt: Attempt) -> None:
        checkpoint = attempt.checkpoint
        self._buffer = buffer
        self._has_resumable_text = bool(checkpoint and checkpoint.text)
        self._has_added_text = False
        self._is_open = is_resumable(attempt.url, attempt.body)
        if checkpoint is None and buffer.may_have_saved_text:
            buffer.has_started_over = True

    def restart(self) -> None:
        self._buffer.has_started_over |= self._has_resumable_text or self._has_added_text
        self._buffer.restart()

    def add(self, delta: Delta) -> None:
        """Add output. It is all resumable or all text-only: resuming drops a text-only tail."""
        if self._is_open and delta.token_ids is None:
            self._is_open = False
            if not self._has_resumable_text:
                self._buffer.restart()
        self._has_resumable_text |= self._is_open and bool(delta.text)
        if not self._buffer.has_started_over and (self._is_open or not self._has_resumable_text):
            self._has_added_text |= bool(delta.text)
            self._buffer.add(delta)


class TokenCount:
    """Counts a claim's tokens by its furthest attempt, so regenerated output counts once."""

    def __init__(self, claim: Claim) -> None:
        self._claim = claim
        self._input = claim.used.input_tokens
        self._most_output = claim.used.output_tokens
        self._output = 0
        self._is_read = False

    @property
    def so_far(self) -> Usage:
        """The usage so far. It is zero until the first output: the engine may still queue it."""
        if self._is_read and not self._input:
            self._input = self._estimate_input()
        return Usage(self._input, 0, max(self._most_output, self._output), 0)

    def begin(self, resumed_tokens: int) -> None:
        self._most_output, self._output = max(self._most_output, self._output), resumed_tokens

    def add(self, delta: Delta) -> None:
        self._is_read = True
        self._input = delta.prompt_tokens or self._input
        self._output += len(delta.token_ids or ()) if delta.new_tokens is None else delta.new_tokens

    def of_answer(self, response: dict[str, Any]) -> Usage:
        """Return the response's usage, with our own counts for any that it lacks."""
        used = Usage.of(response)
        if not used.input_tokens:
            used = used._replace(input_tokens=self._input or self._estimate_input())
        if not used.output_tokens and response.get("choices") and not _states_output(response):
            used = used._replace(output_tokens=self._output or _estimate_output(response))
        return used

    def _estimate_input(self) -> int:
        body = orjson.loads(self._claim.body)
        if sides := scoring.sides(body):
            sizes = ([estimate(each) for each in side] for side in sides)
            return math.ceil(sum(map(sum, scoring.pairs(*sizes))))
        return math.ceil(estimate([body.get(name) for name in _PROMPT_FIELDS]))


def _states_output(response: dict[str, Any]) -> bool:
    """Return whether a zero output count is real: `max_tokens: 0` has one, but some servers report
    zero for everything.
    """
    usage = response.get("usage")
    return isinstance(usage, dict) and "completion_tokens" in usage and any(usage.values())


def _estimate_output(response: dict[str, Any]) -> int:
    choices = [choice for choice in response["choices"] if isinstance(choice, dict)]
    return math.ceil(estimate([choice.get("message") or choice.get("text") for choice in choices]))


def model_fingerprint(model: ModelSettings, revision: str | None) -> str:
    """Return a hash that is equal for two replicas if one may finish the other's answer."""
    engine = model.engine
    weights = model.weights or (engine.base_url if engine.type == "openai" else None)
    shaping = [engine.args.get(name) for name in _SHAPING_ARGS] if engine.type == "vllm" else []
    if model.prompt_format or model.stop:
        shaping.append(model.model_dump(include={"prompt_format", "stop"}))
    described = orjson.dumps([engine.type, weights, revision, shaping], default=str)
    return hashlib.sha256(described).hexdigest()[:16]
