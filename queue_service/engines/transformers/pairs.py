"""Convert queries and documents to the token ids of a cross-encoder's inputs."""

import itertools
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from queue_service.engines import parameters, scores
from queue_service.engines.parameters import Body
from queue_service.engines.protocol import BadRequestError
from queue_service.engines.transformers.encoder_batches import Row
from queue_service.protocol import scoring

_CHARACTERS_PER_TOKEN = 8
# Cutting a text splits one word, which changes the count by less than this.
_CUT_SLACK = 256


class PairTokenizer:
    """Tokenizes each text once, however many pairs it is in. Run it off the event loop."""

    def __init__(self, folder: Path) -> None:
        tokenizer: Any = AutoTokenizer.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False
        )
        self.max_length: int = tokenizer.model_max_length
        self.pad_token: int = tokenizer.pad_token_id or 0
        self._has_types = "token_type_ids" in tokenizer.model_input_names
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        # A sample shows the layout: texts 0 and 1, and runs of special tokens, of text None.
        sample = self._backend.encode("a", "b")
        tokens = zip(sample.sequence_ids, sample.ids, sample.type_ids, strict=True)
        self._layout = [
            (text, kind, [token for _, token, _ in run])
            for (text, kind), run in itertools.groupby(tokens, lambda each: (each[0], each[2]))
        ]
        self._special: int = sample.sequence_ids.count(None)

    def encode(self, body: Body, context: int) -> list[Row]:
        limit, side = scores.pair_limit(body, context), body.get("truncation_side") or "right"
        if limit and limit < self._special + 2:
            message = (
                f"truncate_prompt_tokens of {limit} leaves no room for a query and a document."
            )
            raise BadRequestError("invalid_request", message)
        queries, documents = (
            [self._ids(text, body.get(name), context + 1, side) for text in texts]
            for name, texts in zip(scores.LIMITS, scores.texts(body), strict=True)
        )
        rows = []
        for index, pair in enumerate(scoring.pairs(queries, documents)):
            rows.append(self._join(_fit(*pair, limit - self._special, side) if limit else pair))
            if len(rows[-1].ids) > context:
                raise scores.too_long(index, context)
            if not rows[-1].ids:
                raise BadRequestError(
                    "invalid_request", f"The pair at index {index} has no tokens."
                )
        return rows

    def shorten(self, text: str, tokens: int) -> str:
        """The start of a text, up to the end of so many tokens."""
        encoding = self._tokenize(text, tokens, "right")
        return text if len(encoding) <= tokens else text[: encoding.offsets[tokens - 1][1]]

    def _ids(self, text: str, own_limit: int | None, most: int, side: str) -> list[int]:
        if own_limit:
            most, side = min(own_limit, most), "right"
        return parameters.truncated(list(self._tokenize(text, most, side).ids), most, side)

    def _tokenize(self, text: str, tokens: int, side: str) -> Any:
        """Tokenize only enough of a huge text to have so many tokens left after a cut."""
        cut = (tokens + _CUT_SLACK) * _CHARACTERS_PER_TOKEN
        while True:
            # Only the batch methods release the GIL.
            part = parameters.truncated(text, cut, side)
            (encoding,) = self._backend.encode_batch([part], add_special_tokens=False)
            if cut >= len(text) or len(encoding) > tokens + _CUT_SLACK:
                return encoding
            cut *= 4

    def _join(self, pair: tuple[list[int], list[int]]) -> Row:
        ids: list[int] = []
        types = bytearray()
        for text, kind, special in self._layout:
            run = special if text is None else pair[text]
            ids += run
            types += bytes([kind]) * len(run)
        return Row(ids, types if self._has_types else ())


def _fit(
    query: list[int], document: list[int], room: int, side: str
) -> tuple[list[int], list[int]]:
    """Cut the longer text first, as a tokenizer's `longest_first` does."""
    if len(query) + len(document) <= room:
        return query, document
    shorter = min(len(query), len(document), room // 2)
    kept = shorter if len(query) <= len(document) else room - shorter
    return parameters.truncated(query, kept, side), parameters.truncated(
        document, room - kept, side
    )
