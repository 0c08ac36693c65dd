"""Keep the live text of a background response to one answer.

OpenAI's streams can't take text back, and a client that resumes one says only how many events it
has had. So the ledger shows the text of one answer at most. An attempt that has to start over
after some was shown runs in silence, and its result says so, which lets any later stream refuse.

Across claims no mark is needed: silence adds nothing to go on from, so the next claim finds the
same cause.
"""

from queue_service.consumers.drafts import Draft
from queue_service.engines.protocol import Attempt, Delta
from queue_service.engines.resuming import is_resumable


class SteadyDraft:
    """Stands before a draft that has just begun an attempt."""

    def __init__(self, draft: Draft, attempt: Attempt) -> None:
        checkpoint = attempt.checkpoint
        self._draft = draft
        self._has_resumable_text = bool(checkpoint and checkpoint.text)
        self._has_added_text = False
        self._is_open = is_resumable(attempt.url, attempt.body)
        if checkpoint is None and draft.may_have_saved_text:
            draft.has_started_over = True

    def restart(self) -> None:
        self._draft.has_started_over |= self._has_resumable_text or self._has_added_text
        self._draft.restart()

    def add(self, delta: Delta) -> None:
        """The output is all resumable or all text alone, since a resumption drops a tail unseen."""
        if self._is_open and delta.token_ids is None:
            self._is_open = False
            if not self._has_resumable_text:
                self._draft.restart()
        self._has_resumable_text |= self._is_open and bool(delta.text)
        if not self._draft.has_started_over and (self._is_open or not self._has_resumable_text):
            self._has_added_text |= bool(delta.text)
            self._draft.add(delta)
