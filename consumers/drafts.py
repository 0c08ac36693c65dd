"""A claimed request's output so far, and how much of it the ledger has."""

import hashlib
import math
import time

import orjson

from queue_service.engines.protocol import Checkpoint, Delta
from queue_service.ledger.checkpoints import Addition, Part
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
    described = orjson.dumps([engine.type, weights, revision, shaping], default=str)
    return hashlib.sha256(described).hexdigest()[:16]


class Draft:
    """It lasts as long as its claim, so a rerun on a new engine loses nothing."""

    def __init__(self, claim: Claim) -> None:
        self.claim = claim
        self.unsaved_since = math.inf
        saved = claim.checkpoint or Part(number=0, lineage="", text="", token_ids=())
        self._lineage, self._last_part = saved.lineage, saved.number
        self._texts, self._token_ids = [saved.text], list(saved.token_ids)
        self._saved_texts, self._saved_tokens = len(self._texts), len(self._token_ids)
        self._tokens_at_start = 0
        self._first_gain_at, self._last_gain_at = math.inf, 0.0
        self._is_open = False

    @property
    def seconds_gained(self) -> float:
        """For how long this attempt has made output that the next one would not make again."""
        return max(self._last_gain_at - self._first_gain_at, 0)

    def begin(self, lineage: str, *, resumable: bool) -> Checkpoint | None:
        """Start an attempt, and return where it goes on."""
        if lineage != self._lineage or not resumable:
            self.restart()
        self._lineage, self._is_open = lineage, resumable
        self._tokens_at_start, self._first_gain_at = len(self._token_ids), math.inf
        return Checkpoint("".join(self._texts), tuple(self._token_ids)) if self._token_ids else None

    def restart(self) -> None:
        self._texts, self._token_ids = [], []
        self._saved_texts = self._saved_tokens = 0
        self.unsaved_since = math.inf

    def add(self, delta: Delta) -> None:
        if delta.token_ids is None:
            self._is_open = False
        elif self._is_open and (delta.text or delta.token_ids):
            self._texts.append(delta.text)
            self._token_ids += delta.token_ids
            if delta.token_ids:
                self._note_tokens(time.monotonic())

    def take_unsaved(self) -> Addition:
        self._last_part += 1
        text = "".join(self._texts[self._saved_texts :])
        token_ids = tuple(self._token_ids[self._saved_tokens :])
        part = Part(number=self._last_part, lineage=self._lineage, text=text, token_ids=token_ids)
        addition = Addition(self.claim.seq, self.claim.token, part, not self._saved_tokens)
        self._texts[self._saved_texts :] = [text]
        self._saved_texts, self._saved_tokens = len(self._texts), len(self._token_ids)
        self.unsaved_since = math.inf
        return addition

    def _note_tokens(self, now: float) -> None:
        self.unsaved_since = min(self.unsaved_since, now)
        if len(self._token_ids) > self._tokens_at_start:
            self._first_gain_at, self._last_gain_at = min(self._first_gain_at, now), now
