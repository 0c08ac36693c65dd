"""Convert prompts to token ids, and check that the model can accept them."""

import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from llguidance import LLTokenizer
from transformers import AutoTokenizer

from queue_service.engines import parameters
from queue_service.engines.chat_template import chat_template
from queue_service.engines.parameters import Body, Prompt
from queue_service.engines.protocol import BadRequestError
from queue_service.engines.transformers import tool_calls
from queue_service.engines.transformers.validation import unsupported
from queue_service.settings.prompt_format import PromptFormat

_FIRST_CUT = 1 << 18
# Cutting a text splits one word, which changes the count by less than this.
_CUT_SLACK = 256
# These would be arguments of `apply_chat_template`, not variables of the template.
_RESERVED_TEMPLATE_KWARGS = {
    *("conversation", "messages", "chat_template", "tokenize", "tokenizer_kwargs", "padding"),
    *("truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask"),
    *("add_generation_prompt", "continue_final_message"),
}


class PromptTokenizer:
    """A model's tokenizer and chat template. Encoding is slow, so run it off the event loop."""

    def __init__(
        self, folder: Path, vocabulary: int, prompt_format: PromptFormat | None = None
    ) -> None:
        self._tokenizer: Any = AutoTokenizer.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False
        )
        if prompt_format:
            self._tokenizer.chat_template = chat_template(prompt_format)
        # A model's own template adds the BOS token, but a prompt format doesn't.
        self._chat_needs_special = prompt_format is not None
        self.max_length: int = self._tokenizer.model_max_length
        self.end_token: int | None = self._tokenizer.eos_token_id
        self.pad_token: int = self._tokenizer.pad_token_id or 0
        self._vocabulary = vocabulary
        # The wrapper changes these settings on every call, which isn't thread-safe.
        self._backend = self._tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._token_table: LLTokenizer | None = None
        self._making_table = threading.Lock()

    def encode(
        self, prompt: Prompt, body: Body, context: int, *, add_special: bool = True
    ) -> list[int]:
        limit, side = parameters.prompt_limit(body, context), parameters.truncation_side(body)
        if not isinstance(prompt, str):
            ids = parameters.truncated(prompt, limit, side)
        elif limit:
            ids = self._tokenize_part(prompt, min(limit, context + 1), side, add_special)
        else:
            ids = self._tokenize(prompt, context, add_special)
        if len(ids) > context:
            raise parameters.too_long(len(ids), context)
        if not ids:
            raise BadRequestError("invalid_request", "The prompt has no tokens.")
        self.check_known(ids)
        return ids

    def check_known(self, ids: Iterable[int]) -> None:
        if (highest := max(ids, default=0)) >= self._vocabulary:
            message = f"The token id {highest} is outside the vocabulary of {self._vocabulary}."
            raise BadRequestError("invalid_request", message)

    def encode_chat(self, body: Body, context: int) -> list[int]:
        return self.encode(self._render(body), body, context, add_special=self._chat_needs_special)

    def decode(self, ids: list[int], *, skip_special: bool) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=skip_special))

    def token_table(self, end_tokens: list[int]) -> LLTokenizer:
        """Each token's bytes, for grammars and logprobs. The first call takes about a second."""
        with self._making_table:
            try:
                self._token_table = self._token_table or LLTokenizer(
                    self._backend.to_str(), self._vocabulary, end_tokens
                )
            except ValueError as error:
                what = f"schemas, tools or logprobs with this model's tokenizer ({error})"
                raise unsupported(what) from None
            return self._token_table

    def _tokenize(self, text: str, context: int, add_special: bool) -> list[int]:
        """Tokenize growing prefixes, so that a huge text is rejected cheaply."""
        cut = _FIRST_CUT
        while True:
            # Only the batch methods release the GIL.
            (encoding,) = self._backend.encode_batch_fast([text[:cut]], False, add_special)
            if cut >= len(text):
                return list(encoding.ids)
            if len(encoding) > context + _CUT_SLACK:
                raise parameters.too_long(f"more than {len(encoding) - _CUT_SLACK}", context)
            cut *= 4

    def _tokenize_part(self, text: str, limit: int, side: str, add_special: bool) -> list[int]:
        """Return at most `limit` tokens, special ones included, from as little text as needed."""
        room = limit - (self._backend.num_special_tokens_to_add(False) if add_special else 0)
        if room < 1:
            message = f"truncate_prompt_tokens of {limit} leaves room only for special tokens."
            raise BadRequestError("invalid_request", message)
        cut = _FIRST_CUT
        while True:
            part = parameters.truncated(text, cut, side)
            (encoding,) = self._backend.encode_batch_fast([part], False, False)
            if cut >= len(text) or len(encoding) > room + _CUT_SLACK:
                break
            cut *= 4
        encoding.truncate(room, direction=side)
        return list(self._backend.post_process(encoding, None, add_special).ids)

    def _render(self, body: Body) -> str:
        if not self._tokenizer.chat_template:
            message = "This model has no chat template. Send its prompts to /v1/completions."
            raise BadRequestError("unsupported_endpoint", message)
        variables = body.get("chat_template_kwargs") or {}
        if reserved := sorted(_RESERVED_TEMPLATE_KWARGS.intersection(variables)):
            raise unsupported(f"`chat_template_kwargs.{reserved[0]}`")
        continues = bool(body.get("continue_final_message"))
        add_prompt, messages = body.get("add_generation_prompt"), body["messages"]
        if body.get("tools"):
            messages = tool_calls.with_tools(messages, tool_calls.offered(body))
        try:
            text = self._tokenizer.apply_chat_template(
                [_text_message(message) for message in messages],
                tokenize=False,
                add_generation_prompt=not continues if add_prompt is None else add_prompt,
                continue_final_message=continues,
                **variables,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            message = f"The model's chat template refused the messages: {str(error)[:300]}"
            raise BadRequestError("invalid_request", message) from None
        return str(text)


def _text_message(message: Body) -> Body:
    """Convert a message to the form that a text model's template expects."""
    role = "system" if message["role"] == "developer" else message["role"]
    return message | {"role": role, "content": parameters.message_text(message)}
