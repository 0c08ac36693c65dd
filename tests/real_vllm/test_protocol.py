"""The tests that every engine passes, on the fixtures of this folder."""

from tests.engines import test_every_engine
from tests.real_vllm.official import on_one_loop

pytestmark = on_one_loop

# test_processes.py has real failed starts, and test_answers.py vLLM's own way with such a limit.
LEFT_OUT = ("failed_start", "beyond_the_room")
globals().update(
    (name, test)
    for name, test in vars(test_every_engine).items()
    if name.startswith("test_") and not any(part in name for part in LEFT_OUT)
)
