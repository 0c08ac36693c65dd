"""Lines in the shapes that vLLM prints. tests/real_vllm has it print them."""

import pytest

from queue_service.engines.vllm.output import Cause, Censor

SERVER = "(APIServer pid=6) ERROR 01-01 10:00:00 [serving.py:9] "
CORE = "(EngineCore pid=7) ERROR 01-01 10:00:00 [core.py:9] "
LATER = "(EngineCore pid=7) INFO 01-01 10:00:01 [core.py:20] Shutting down"
TRACEBACK = ["Traceback (most recent call last):", '  File "/vllm/a.py", line 9, in run']


def passed(lines):
    censor = Censor()
    return [kept for line in lines if (kept := censor.passed(line, 0))]


@pytest.mark.parametrize("head", ["", CORE])
@pytest.mark.parametrize("field", [[], ["block_size"]])
def test_an_invalid_config_gives_its_reason(head, field):
    lines = [
        "pydantic_core.ValidationError: 1 validation error for CacheConfig",
        *field,
        "  Too large. [type=value_error, input_value=9]",
        "    For further information",
    ]
    cause = Cause()
    for line in lines:
        cause.note(head + line)
    assert str(cause) == ": ".join([lines[0], *field, "Too large."])


@pytest.mark.parametrize("head", ["", "[rank0]: ", "(RayWorker pid=7, ip=a) ", "    | ", CORE])
@pytest.mark.parametrize("error", ["Exception: No memory", "zmq.Again: Busy", "KeyboardInterrupt"])
def test_a_traceback_keeps_its_frames_and_the_first_line_of_its_error(head, error):
    kept = [head + line for line in (*TRACEBACK, error)]
    more = ["   1 | start: /private(/", "", "TypeError: private", '  File "private", line 1, in f']
    lines = [*kept[:2], f"{head}    run()", kept[2], *(head + line for line in more), LATER]
    assert passed(lines) == [*kept, f"{head}[hidden]", LATER]


@pytest.mark.parametrize(
    ("first", "head"), [(f"{SERVER}Failed", SERVER), ("ERROR:    Exception in ASGI", "")]
)
def test_an_error_of_the_server_keeps_only_its_type(first, head):
    lines = [first, *(head + line for line in TRACEBACK), LATER, f"{head}Bad: Unknown private"]
    assert passed([*lines, f"{head}private"]) == [
        *lines[:-1],
        f"{head}Bad: [hidden]",
        f"{head}[hidden]",
    ]


def test_a_native_crash_shows_at_once_after_a_traceback_and_other_lines_after_a_pause():
    censor, crash = Censor(), "  what():  CUDA error: an illegal memory access"
    lines = [*TRACEBACK, "RuntimeError: No", crash]
    assert [censor.passed(line, 0) for line in lines] == lines
    assert [censor.passed("Aborted", now) for now in (0, 5, 5)] == ["[hidden]", *["Aborted"] * 2]


def test_records_that_inform_all_pass():
    lines = [LATER, LATER, "INFO:     One", "INFO:     Two"]
    assert passed(lines) == lines
