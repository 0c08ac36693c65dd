"""Fixtures that run one vLLM at a time, because starting is slow and a TPU serves one process."""

import pytest
import pytest_asyncio

from queue_service.engines import create_engine
from tests.real_vllm import official
from tests.support.attempts import CHAT_WEIGHTS, EMBEDDING_WEIGHTS

pytest.register_assert_rewrite("tests.support.engine_contract")

fixture = pytest_asyncio.fixture(loop_scope="session")
SEEDED = ("would_have_answered[n]", "resuming_would_change_starts_over")


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.timeout(600))


@pytest.fixture(autouse=True)
def no_seed_on_a_tpu(request):
    if request.node.name.endswith(SEEDED) and official.platform().endswith("on tpu"):
        pytest.skip("vLLM refuses a request's seed on a TPU.")


@pytest.fixture
def rounding():
    """A device may multiply float32 with fewer bits."""
    return 1e-3


class SharedEngine:
    def __init__(self):
        self._weights = self._engine = None

    async def engine(self, weights):
        if weights != self._weights:
            await self.stop()
            self._engine = create_engine(official.entry(weights))
            await self._engine.start()
            self._weights = weights
        return self._engine

    async def stop(self):
        engine, self._weights, self._engine = self._engine, None, None
        if engine:
            await engine.stop()


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def shared():
    shared = SharedEngine()
    yield shared
    await shared.stop()


@fixture
async def engine(shared):
    return await shared.engine(CHAT_WEIGHTS)


@fixture
async def embedder(shared):
    return await shared.engine(EMBEDDING_WEIGHTS)


@fixture
async def settings(shared):
    """Stop the shared vLLM, for a test that starts its own."""
    await shared.stop()
    return official.entry
