"""Describe tools to a model, and read its calls.

Every model gets the Hermes format, which Qwen and many others are trained on. A grammar enforces
it, so it also works on a model whose chat template knows nothing of tools.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

from queue_service.engines import parameters
from queue_service.engines.parameters import Body
from queue_service.engines.protocol import BadRequestError
from queue_service.engines.responses import Call
from queue_service.engines.transformers.detokenizer import partial_start
from queue_service.protocol.json_schemas import forced_functions

OPEN, CLOSE = "<tool_call>", "</tool_call>"

_INSTRUCTIONS = f"""\
You can call these functions:
<tools>
{{tools}}
</tools>

Write each call like this:
{OPEN}
{{{{"name": <the function's name>, "arguments": <a JSON object>}}}}
{CLOSE}"""
_CALL = re.compile(rf'\s*{OPEN}\n{{"name": ("(?:[^"\\]|\\.)*"), "arguments": ')


def offered(body: Body) -> list[Body]:
    """The functions that the answer may call."""
    if body.get("tool_choice") not in (None, "auto"):
        return forced_functions(body)
    return [tool["function"] for tool in body.get("tools") or ()]


def call_start(name: str) -> str:
    """A call's text, from after its opening tag up to its arguments."""
    return f'\n{{"name": {json.dumps(name)}, "arguments": '


def with_tools(messages: list[Body], functions: list[Body]) -> list[Body]:
    """Write the functions, the earlier calls and their results into the messages' text."""
    plain: list[Body] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        text = parameters.message_text(message)
        if message["role"] != "tool":
            parts = filter(None, [text, *_written_calls(message)])
            plain.append({"role": message["role"], "content": "\n".join(parts)})
            continue
        result = f"<tool_response>\n{text}\n</tool_response>"
        if before.get("role") == "tool":
            plain[-1]["content"] += f"\n{result}"
        else:
            plain.append({"role": "user", "content": result})
    if not functions:
        return plain
    listed = ({"type": "function", "function": function} for function in functions)
    text = _INSTRUCTIONS.format(tools="\n".join(json.dumps(t, ensure_ascii=False) for t in listed))
    if plain[0]["role"] in ("system", "developer"):
        text = f"{plain.pop(0)['content']}\n\n{text}"
    return [{"role": "system", "content": text}, *plain]


def _written_calls(message: Body) -> list[str]:
    try:
        functions = [call["function"] for call in message.get("tool_calls") or ()]
        return [f"{OPEN}{call_start(f['name'])}{f['arguments'] + '}'}\n{CLOSE}" for f in functions]
    except (KeyError, TypeError):
        cause = "Each of a message's tool_calls needs a function with `name` and `arguments` text."
        raise BadRequestError("invalid_request", cause) from None


class CallReader:
    """Splits an answer, as it is generated, into its text and the calls that follow the text."""

    def __init__(self, *, after_text: bool) -> None:
        self._after_text = after_text
        self._has_text = False
        self._held = ""

    def add(self, new: str) -> str:
        """Add output, and return what is certain to be text."""
        text = self._held + new
        cut = text.find(OPEN)
        cut = partial_start(text, [OPEN]) if cut < 0 else cut
        # JSON is never followed by a call, but may quote the tag.
        if not self._after_text and (cut or self._has_text):
            self._has_text, cut = True, len(text)
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        """Return text that only began like a call. Call this after the last output."""
        return "" if self._held.startswith(OPEN) else self._held

    def calls(self) -> Iterator[Call]:
        """The calls. As with OpenAI, one that was cut short has the start of its arguments."""
        text, at = self._held, 0
        while found := _CALL.match(text, at):
            end = len(text)
            with suppress(ValueError, RecursionError):
                _, end = json.JSONDecoder().raw_decode(text, found.end())
            yield Call(json.loads(found[1]), text[found.end() : end])
            at = end + len(f"}}\n{CLOSE}")
