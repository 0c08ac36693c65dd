"""The finish reasons, in lower case, with which OpenAI-compatible servers give an answer.

Any other, such as `content_filter` or `repetition`, says that the text is no whole answer.
"""

STOPPED = ("stop", "eos", "eos_token", "stop_sequence", "end_turn")
CALLED_TOOL = ("tool_calls", "function_call", "tool_use")
OUT_OF_TOKENS = ("length", "max_tokens", "model_length")
