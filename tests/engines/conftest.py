import pytest

from tests.support.attempts import STAND_IN
from tests.support.scripted_server import ScriptedServer

pytest.register_assert_rewrite("tests.support.engine_contract")


@pytest.fixture(scope="session")
def stand_in_vllm():
    """A `command` for the vllm engine."""
    return list(STAND_IN)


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
