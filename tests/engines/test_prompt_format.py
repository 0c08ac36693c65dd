"""A model's `prompt_format` and `stop`."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jinja2 import TemplateError
from pydantic import ValidationError
from transformers.utils.chat_template_utils import render_jinja_template

from queue_service.engines.chat_template import chat_template
from queue_service.engines.vllm import command, loading
from queue_service.settings.prompt_format import PromptFormat
from tests.support.attempts import answer, chat, completion, embedding, model, started, text
from tests.support.model_files import TAGS

INSIDE = {"user": "<u>{system}{instruction}</u>", "system_in_user": True}
ALWAYS = {"add_system_tags_even_if_message_is_empty": True}
DEFAULT = {"default_system_message": " D "}
ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
TRICKY = ["{{ 7*7 }}", "{% raw %}", "-%}", "{#", "{system}", "\\", "'", '"', "\r\n", "\0", "é😀"]
tricky = st.lists(st.sampled_from(TRICKY) | st.text(max_size=3), max_size=5).map("".join)


def render(changes, *turns):
    messages = [{"role": ROLES[turn[0]], "content": turn[1:]} for turn in turns]
    template = chat_template(PromptFormat(**TAGS | changes))
    prompts, _ = render_jinja_template([messages], chat_template=template, add_generation_prompt=1)
    return prompts[0]


@pytest.mark.parametrize(
    ("changes", "turns", "prompt"),
    [
        ({}, ["u 1 ", "a2\n", "u3"], "<u>1</u><a>2</a><u>3</u><a>"),
        ({"strip_whitespace": False}, ["s S", "u 1 "], "<s> S</s><u> 1 </u><a>"),
        ({}, ["u1", "s S "], "<s>S</s><u>1</u><a>"),
        (DEFAULT, ["u1"], "<s>D</s><u>1</u><a>"),
        (DEFAULT, ["s", "u1"], "<u>1</u><a>"),
        (ALWAYS, ["u1"], "<s></s><u>1</u><a>"),
        (INSIDE, ["u1"], "<u>1</u><a>"),
        (INSIDE, ["s S ", "u1", "a2", "u3"], "<u><s> S </s>1</u><a>2</a><u>3</u><a>"),
        (INSIDE, ["s", "u1"], "<u><s></s>1</u><a>"),
        (INSIDE | DEFAULT, ["a0", "u1"], "<a>0</a><u><s> D </s>1</u><a>"),
        (INSIDE | ALWAYS, ["u1"], "<u><s></s>1</u><a>"),
    ],
)
def test_a_prompt_is_built_as_rayllm_built_it(changes, turns, prompt):
    assert render(changes, *turns) == prompt


@settings(max_examples=40, derandomize=True, deadline=None)
@given(tricky, tricky)
def test_text_stays_text(ours, theirs):
    user = ours.replace("{", "{{").replace("}", "}}") + "{system}{instruction}"
    changes = INSIDE | {"user": user, "trailing_assistant": ours, "strip_whitespace": False}
    assert render(changes, f"s{theirs}", f"u{theirs}") == f"{ours}<s>{theirs}</s>{theirs}{ours}"


@pytest.mark.parametrize("turns", [["s1", "s2", "u3"], ["u1", "t2"]])
def test_no_message_is_dropped_silently(turns):
    with pytest.raises(TemplateError, match="This model takes"):
        render({}, *turns)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"user": "{prompt}"}, "'prompt'"),
        ({"user": "{instruction.__class__}"}, "can't fill in"),
        ({"user": "{instruction} {"}, "lone brace"),
        ({"system": "none"}, "must hold {instruction}"),
        ({"system_in_user": True}, "must hold {system}"),
        ({"user": "{system}{instruction}"}, "needs system_in_user"),
    ],
)
def test_a_format_that_can_not_work_is_refused(changes, cause):
    with pytest.raises(ValidationError, match=cause):
        PromptFormat(**TAGS | changes)


def test_vllm_is_given_the_format_as_its_template():
    entry = model({"type": "vllm", "command": "vllm"}, weights="w", prompt_format=TAGS)
    words = command.command_line(entry, entry.engine, loading.WeightsSource("w", None), "/s")
    assert f"--chat-template={chat_template(entry.prompt_format)}" in words


async def test_transformers_answers_a_chat_as_it_completes_the_formatted_prompt(tiny_weights):
    greedy = {"temperature": 0, "max_tokens": 6}
    async with started(model("transformers", weights=tiny_weights, prompt_format=TAGS)) as engine:
        asked = await answer(engine, chat(" Hi ", **greedy))
        completed = await answer(engine, completion("<u>Hi</u><a>", **greedy))
    assert (text(asked), asked["usage"]) == (text(completed), completed["usage"])


async def test_a_models_stops_count_beside_a_requests_own():
    engine = {"type": "simulated", "args": {"token_seconds": 0, "min_output_tokens": 20}}
    async with started(model(engine)) as plain:
        whole = text(await answer(plain, chat()))
    early, late = whole[10:25], whole[40:55]
    async with started(model(engine, stop=late)) as stopping:
        assert text(await answer(stopping, chat(stop="absent"))) == whole[:40]
        assert text(await answer(stopping, chat(stop=[early]))) == whole[:10]
        assert (await answer(stopping, embedding()))["data"]
