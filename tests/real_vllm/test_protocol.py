"""The tests that every engine must pass, on real vLLM."""

from tests.real_vllm.official import on_one_loop
from tests.support.engine_contract import EngineContract

pytestmark = on_one_loop


class TestContract(EngineContract):
    pass
