"""A claimed request's output so far, and how much of it the ledger has."""

import hashlib
import math
import time
from collections.abc import Callable

import orjson

from queue_service.consumers.token_counts import TokenCount
from queue_service.engines.protocol import Checkpoint, Delta
from queue_service.ledger.checkpoints import TEXT_ONLY, Addition, Part
from queue_service.ledger.claims import Claim
from queue_service.settings import ModelSettings

# The engine arguments that change what a model says, and not only how fast.
_SHAPING_ARGS = (
    *("tokenizer", "tokenizer_mode", "tokenizer_revision", "revision", "chat_template"),
    *("default_chat_template_kwargs", "dtype", "quantization", "hf_overrides"),
    *("generation_config", "override_generation_config", "reasoning_parser"),
)


def lineage(model: ModelSettings, revision: str | None) -> str:
    """Equal for two replicas where one may finish the other's answer."""
    engine = model.engine
    weights = model.weights or (engine.base_url if engine.type == "openai" else None)
    shaping = [engine.args.get(name) for name in _SHAPING_ARGS] if engine.type == "vllm" else []
    if model.prompt_format or model.stop:
        shaping.append(model.model_dump(include={"prompt_format", "stop"}))
    described = orjson.dumps([engine.type, weights, revision, shaping], default=str)
    return hashlib.sha256(described).hexdigest()[:16]


class Draft:
    """It lasts as long as its claim, so a rerun on a new engine loses nothing."""

    def __init__(self, claim: Claim, on_stale: Callable[[int], None]) -> None:
        """`on_stale` is given the claim's token when `is_stale` comes to hold."""
        self.claim = claim
        self.tokens = TokenCount(claim)
        self.gaining_since = math.inf
        """When the first token came that no checkpoint has counted. Other saves count none."""
        self.has_started_over = False
        """Set by `SteadyDraft`, which lasts for one attempt, for the attempts that follow."""
        self._on_stale = on_stale
        saved = claim.checkpoint or Part(number=0, lineage="", text="", token_ids=())
        self._lineage, self._last_part = saved.lineage, saved.number
        self._texts, self._token_ids = [saved.text], list(saved.token_ids)
        self._saved_texts, self._saved_tokens = len(self._texts), len(self._token_ids)
        # Output that nobody can go on from. It is saved only for a watcher.
        self._text_only: list[str] = []
        self._is_first, self._is_new_attempt = claim.checkpoint is None, True
        # What the ledger has. A claim does not tell whether text alone follows its checkpoint.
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
    def has_unsaved_text(self) -> bool:
        return bool(self._text_only) or any(self._texts[self._saved_texts :])

    @property
    def may_have_saved_text(self) -> bool:
        return self._has_checkpoint or self._may_have_text_only

    @property
    def is_stale(self) -> bool:
        """Whether the ledger may have discarded text, which a new watcher would be given."""
        if self._is_new_attempt and self._may_have_text_only:
            return True
        return self._is_first and self._has_checkpoint and not self._spares_checkpoint

    @property
    def _spares_checkpoint(self) -> bool:
        """Until a new answer has begun, this attempt may fail and another use the old one."""
        return self._has_checkpoint and not (self._texts or self._text_only)

    def begin(self, lineage: str, *, resumable: bool) -> Checkpoint | None:
        """Start an attempt, and return where it goes on."""
        if lineage != self._lineage or not resumable or not self._token_ids:
            self.restart()
        self._text_only, self._is_new_attempt = [], True
        self._lineage, self._is_open = lineage, resumable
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

    def take_unsaved(self, *, is_watched: bool, is_progress: bool) -> Addition:
        """The next part, which may be empty. Text alone waits until all before it is taken."""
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
        return Addition(seq, token, part, is_first, drops, is_watched, is_progress, used)

    def _tell_if_stale(self) -> None:
        if self.is_stale:
            self._on_stale(self.claim.token)

    def _take_resumable(self) -> Part:
        text = "".join(self._texts[self._saved_texts :])
        token_ids = tuple(self._token_ids[self._saved_tokens :])
        self._texts[self._saved_texts :] = [text]
        self._saved_texts, self._saved_tokens = len(self._texts), len(self._token_ids)
        return Part(number=self._last_part, lineage=self._lineage, text=text, token_ids=token_ids)

    def _take_text_only(self) -> Part:
        text, self._text_only = "".join(self._text_only), []
        return Part(number=self._last_part, lineage=TEXT_ONLY, text=text, token_ids=())

    def _note_tokens(self, now: float) -> None:
        self.gaining_since = min(self.gaining_since, now)
        if len(self._token_ids) > self._tokens_at_start:
            self._first_gain_at, self._last_gain_at = min(self._first_gain_at, now), now
