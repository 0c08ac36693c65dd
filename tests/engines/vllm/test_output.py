"""Parse lines in the formats that vLLM prints. tests/real_vllm checks vLLM's real output."""

import pytest

from queue_service.engines.vllm.output import FailureCause, LogRedactor

SERVER = "(APIServer pid=6) ERROR 01-01 10:00:00 [serving.py:9] "
CORE = "(EngineCore pid=7) ERROR 01-01 10:00:00 [core.py:9] "
LATER = "(EngineCore pid=7) INFO 01-01 10:00:01 [core.py:20] Shutting down"
TRACEBACK = ["Traceback (most recent call last):", '  File "/vllm/a.py", line 9, in run']


def redacted(lines):
    redactor = LogRedactor()
    return [kept for line in lines if (kept := redactor.redact(line, 0))]


@pytest.mark.parametrize("prefix", ["", CORE])
@pytest.mark.parametrize("field", [[], ["block_size"]])
def test_an_invalid_config_gives_its_reason(prefix, field):
    lines = [
        "pydantic_core.ValidationError: 1 validation error for CacheConfig",
        *field,
        "  Too large. [type=value_error, input_value=9]",
        "    For further information",
    ]
    cause = FailureCause()
    for line in lines:
        cause.add_line(prefix + line)
    assert str(cause) == ": ".join([lines[0], *field, "Too large."])


@pytest.mark.parametrize("prefix", ["", "[rank0]: ", "(RayWorker pid=7, ip=a) ", "    | ", CORE])
@pytest.mark.parametrize("error", ["Exception: No memory", "zmq.Again: Busy", "KeyboardInterrupt"])
def test_a_traceback_keeps_its_frames_and_the_first_line_of_its_error(prefix, error):
    kept = [prefix + line for line in (*TRACEBACK, error)]
    more = ["   1 | start: /private(/", "", "TypeError: private", '  File "private", line 1, in f']
    lines = [*kept[:2], f"{prefix}    run()", kept[2], *(prefix + line for line in more), LATER]
    assert redacted(lines) == [*kept, f"{prefix}[hidden]", LATER]


@pytest.mark.parametrize(
    ("first", "prefix"), [(f"{SERVER}Failed", SERVER), ("ERROR:    Exception in ASGI", "")]
)
def test_an_error_of_the_server_keeps_only_its_type(first, prefix):
    lines = [first, *(prefix + line for line in TRACEBACK), LATER, f"{prefix}Bad: Unknown private"]
    assert redacted([*lines, f"{prefix}private"]) == [
        *lines[:-1],
        f"{prefix}Bad: [hidden]",
        f"{prefix}[hidden]",
    ]


def test_a_native_crash_shows_at_once_after_a_traceback_and_other_lines_after_a_pause():
    redactor, crash = LogRedactor(), "  what():  CUDA error: an illegal memory access"
    lines = [*TRACEBACK, "RuntimeError: No", crash]
    assert [redactor.redact(line, 0) for line in lines] == lines
    assert [redactor.redact("Aborted", now) for now in (0, 5, 5)] == ["[hidden]", *["Aborted"] * 2]


def test_info_records_all_pass():
    lines = [LATER, LATER, "INFO:     One", "INFO:     Two"]
    assert redacted(lines) == lines
