import asyncio
import sys

import pytest
from aiohttp import web

from tests.support import ROOT

STAND_IN = (sys.executable, str(ROOT / "tests/support/stand_in_vllm.py"))


@pytest.fixture(scope="session")
def stand_in_vllm():
    """A `command` for the vllm engine."""
    return list(STAND_IN)


class ScriptedServer:
    """Replies to each route as a test tells it to, and keeps what it was sent."""

    def __init__(self):
        self.routes = {}
        self.requests = []
        self.bodies = []
        self.lists("theirs")
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)

    async def start(self):
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"

    async def stop(self):
        if self._runner.sites:
            await self._runner.cleanup()

    def lists(self, *names, **card):
        self.replies({"data": [{"id": name, **card} for name in names]}, path="/v1/models")

    def replies(self, document, status=200, headers=None, path="/v1/chat/completions"):
        async def reply(_):
            if isinstance(document, str):
                return web.Response(text=document, status=status, headers=headers)
            return web.json_response(document, status=status, headers=headers)

        self.routes[path] = reply

    def streams(self, pieces, then="end", path="/v1/chat/completions"):
        async def reply(request):
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await response.prepare(request)
            for piece in pieces:
                await response.write(piece)
                await asyncio.sleep(0)
            if then == "cut":
                request.transport.close()
            while then == "ping":
                await response.write(b": ping\n\n")
                await asyncio.sleep(0.01)
            return response

        self.routes[path] = reply

    async def _handle(self, request):
        self.requests.append(request)
        if request.method == "POST":
            self.bodies.append(await request.json())
        if request.path not in self.routes:
            return web.json_response({"detail": "Not Found"}, status=404)
        return await self.routes[request.path](request)


@pytest.fixture
async def server():
    server = ScriptedServer()
    await server.start()
    yield server
    await server.stop()


@pytest.fixture(scope="session")
def tiny_weights(tmp_path_factory):
    """A random model with the real tokenizer, for tests that need thousands of tokens."""
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    from tests.support.attempts import CHAT_WEIGHTS, downloaded

    folder = tmp_path_factory.mktemp("tiny")
    tokenizer = AutoTokenizer.from_pretrained(downloaded(CHAT_WEIGHTS))
    refusal = "{% if messages[0].role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    tokenizer.chat_template = refusal + tokenizer.chat_template
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=2048,
        initializer_range=0.5,
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)
