"""The finish reasons, in lower case, that OpenAI-compatible servers use for an answer.

Any other reason, such as `content_filter` or `repetition`, means that the answer is incomplete.
"""

STOPPED = ("stop", "eos", "eos_token", "stop_sequence", "end_turn")
CALLED_TOOL = ("tool_calls", "function_call", "tool_use")
OUT_OF_TOKENS = ("length", "max_tokens", "model_length")
