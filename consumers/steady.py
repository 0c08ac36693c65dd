"""Keep the live text of a background response to one answer.

OpenAI's streams can't take text back, and a client that resumes one says only how many events it
has had. So the ledger shows the text of one answer at most. An attempt that has to start over
after some was shown runs in silence, and its result says so, which lets any later stream refuse.
"""

from weakref import WeakSet

from queue_service.consumers.drafts import Draft
from queue_service.engines.protocol import Attempt, Delta
from queue_service.engines.resuming import is_resumable

# A draft outlives its engine, and with it whatever else an attempt can reach. Across claims
# nothing is needed: silence adds nothing to go on from, so the next one finds the same cause.
_started_over: WeakSet[Draft] = WeakSet()


class SteadyDraft:
    """Stands before a draft that has just begun an attempt."""

    def __init__(self, draft: Draft, attempt: Attempt) -> None:
        checkpoint = attempt.checkpoint
        self._draft = draft
        self._has_resumable_text = bool(checkpoint and checkpoint.text)
        self._is_open = is_resumable(attempt.url, attempt.body)
        if checkpoint is None and draft.is_stale:
            _started_over.add(draft)

    @property
    def has_started_over(self) -> bool:
        return self._draft in _started_over

    def restart(self) -> None:
        if self._has_resumable_text:
            _started_over.add(self._draft)
        self._draft.restart()

    def add(self, delta: Delta) -> None:
        """The output is all resumable or all text alone, since a resumption drops a tail unseen."""
        if self._is_open and delta.token_ids is None:
            self._is_open = False
            if not self._has_resumable_text:
                self._draft.restart()
        self._has_resumable_text |= self._is_open and bool(delta.text)
        if not self.has_started_over and (self._is_open or not self._has_resumable_text):
            self._draft.add(delta)
