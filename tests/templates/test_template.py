import json
import pickle
from datetime import date
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from queue_service.templates import Template, TemplateError, load_template

MESSAGES = [{"role": "user", "content": "Hi"}]
PARTS = [{"type": "text", "text": "Hi"}]


def prompt(source, **variables):
    return Template({"prompt": source}).render(variables)["prompt"]


@pytest.mark.parametrize(
    ("source", "value", "expected"),
    [
        ("<{{ value }}>", None, "<>"),
        ("{{ value }}", None, ""),
        ("{{ value }}", "007", "007"),
        ("{{ value }}\n", True, "true\n"),
        ("{{ value }}", {"ä": [1, None, "<"]}, '{"ä": [1, null, "<"]}'),
        ("{{ '=' ~ value }} {{ value | upper }}", ["a", None], '=["a", null] ["A", NULL]'),
        ("{{ value | join('|') }}", [None, False, {}], "|false|{}"),
        ("{{ value | tojson }}", {"b": "<'", "a": 1}, '{"b": "<\'", "a": 1}'),
        ("{{ value.items }} {{ value.values }}", {"items": 1, "values": 2}, "1 2"),
        ("{{ value.items | default('none') }}", {}, "none"),
        (
            "{% for k, v in value.items() %}{{ loop.index }}{{ k }}{% endfor %}",
            {"items": 0},
            "1items",
        ),
        ("{{ value.get('a', 'b').upper()[:1] }}{{ '!' if value }}", {}, "B"),
        ("{{ value | selectattr('n', 'even') | sum('n') }}", [{"n": 2}, {"n": 3}], "2"),
        ("{{ '%.1f %s' | format(value, none) }}", 0.25, "0.2 "),
        ("{{ value | striptags | truncate(7, true, '', 0) }}", "<b>one</b> two three", "one two"),
        (
            "{{ value }} {{ value[0].year }}",
            [date(2027, 1, 4), Decimal("1.10")],
            '["2027-01-04", "1.10"] 2027',
        ),
    ],
)
def test_values_print_as_json_does(source, value, expected):
    assert prompt(source, value=value) == expected


@pytest.mark.parametrize(
    ("field", "value", "expected"),
    [
        ("max_tokens", "64", 64),
        ("max_tokens", "", None),
        ("max_tokens", "many", "many"),
        ("temperature", " 0.5", 0.5),
        ("logprobs", "TRUE", True),
        ("custom_id", 17, "17"),
        ("model", "", None),
        ("stop", ["a"], ["a"]),
        ("stop", "[1]", "[1]"),
        ("metadata", '{"a": 1}', {"a": 1}),
    ],
)
def test_a_whole_expression_takes_the_type_of_its_field(field, value, expected):
    rendered = Template({"prompt": "Hi", field: "{{ x }}"}).render({"x": value})[field]
    assert (rendered, type(rendered)) == (expected, type(expected))


def test_types_follow_the_place_in_either_spelling():
    def render(document, x):
        return Template(document).render({"x": x})

    for given_messages in (MESSAGES, json.dumps(MESSAGES)):
        assert render({"messages": "{{ x }}\n"}, given_messages) == {"messages": MESSAGES}
    nested = {"body": {"messages": [{"role": "user", "content": "{{ x }}"}]}}
    for value, content in ((PARTS, PARTS), (["a"], '["a"]'), (7, "7")):
        assert render(nested, value)["body"]["messages"][0]["content"] == content
    embedding = {"url": "/v1/embeddings", "body": {"input": "{{ x }}", "dimensions": "{{ x }}"}}
    assert render(embedding, "8")["body"] == {"input": "8", "dimensions": 8}
    free = {"prompt": "Hi", "metadata": {"as_is": "{{ x }}"}, "logit_bias": {5: "{{ x }}"}}
    assert render(free, "1") == {"prompt": "Hi", "metadata": {"as_is": "1"}, "logit_bias": {"5": 1}}


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.sampled_from(['"', "\n", "{{ x }}", "{% raw %}", "model: b", "\\", "#"])))
def test_data_is_never_run_and_adds_no_field(pieces):
    data = "".join(pieces)
    rendered = Template({"prompt": "<{{ x }}>", "user": "u"}).render({"x": data})
    assert rendered == {"prompt": f"<{data}>", "user": "u"}


def test_names_are_the_variables_and_the_keys_of_row():
    source = (
        "{% for a in range(n) %}{{ a }}{% endfor %}{{ namespace }}{{ row['A b'] }}{{ row.c.d }}"
    )
    template = pickle.loads(pickle.dumps(Template({"prompt": source})))
    assert template.names == {"n", "namespace", "row", "A b", "c"}


@pytest.mark.parametrize(
    ("source", "value", "said"),
    [
        ("{{ valeu }}", 1, "prompt: Unknown name 'valeu'. Did you mean 'value'?"),
        ("{{ [value.bdy] }}", {"body": 1}, "Unknown key 'bdy'. Did you mean 'body'?"),
        ("{{ value.a.b }}", {"a": None}, "no 'b' in null"),
        ("{{ 1 / value }}", 0, "division by zero"),
        ("{{ value.__class__ }}", "", "no '__class__'"),
        ("{% for a in value %}{{ loop.__class__ }}{% endfor %}", [1], "unsafe"),
        ("{{ value.pop() }}", [1], "Unknown method 'pop'"),
        ("{{ value.format(1) }}", "{:999999999}", "Unknown method 'format'"),
        ("{{ 'x' * value }}", 10**9, "128 MiB"),
        ("{{ value * [1] }}", 10**9, "128 MiB"),
        ("{{ ['x' * value] * value }}", 10**5, "128 MiB"),
        ("{{ 'x' * value }}", 17 << 20, "16 MiB"),
        ("{% for a in range(value) %}" + "x" * 999 + "{% endfor %}", 50_000, "16 MiB"),
        ("{{ 9 ** value }}", 10**9, "4096 bits"),
        ("{{ 'x' | center(value) }}", 10**9, "128 MiB"),
        ("{{ 'x\ny' | indent(value) }}", 10**9, "128 MiB"),
        ("{{ 1 | round(value, 'ceil') }}", 10**9, "precision"),
        ("{{ value % 2 }}", "%999999999d", "128 MiB"),
        ("{{ value % (999999999, 1) }}", "%*d", "width"),
        ("{{ value is odd }}", "%999999999d", "not a plain number"),
        ("{{ value | replace('', value) }}", "x" * 20_000, "128 MiB"),
        ("{{ value.join(value | list) }}", "x" * 20_000, "128 MiB"),
        ("{{ value | striptags }}", "<a>" * 100_000, "128 MiB"),
        ("{{ value | select('in', value) | list }}", [0] * 10_000, "128 MiB"),
        ("{{ range(value) | list }}", 10**30, "100,000 steps"),
        ("{% for a in value %}{% for b in value %}{% endfor %}{% endfor %}", [0] * 999, "steps"),
    ],
    ids=lambda part: str(part)[:30],
)
def test_a_failed_rendering_says_why_and_does_not_affect_the_next(source, value, said):
    with pytest.raises(TemplateError) as caught:
        prompt(source, value=value)
    assert said in str(caught.value)
    assert prompt("{{ value }}!", value="Hi") == "Hi!"


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("prompt: {{ text }}", "line 1 .* needs quotes"),
        ("max_tokens: 5\nprompt: Classify: {{ text }}", "line 2 .* needs quotes"),
        ("prompt: Ticket #{{ id }}", "starts a comment.* needs quotes"),
        ("Summarise {{ text }}", "keys and values"),
        ("", "keys and values"),
        ("max_tokens:\xa05\nprompt: '{{ a }}'", "no-break space"),
        ('// Mine\n{"prompt": "{{ a }}"}', "starts with #"),
        ('{"prompt": "a", "prompt": "b"}', "given twice"),
        ("promt: '{{ a }}'", "Did you mean 'prompt'"),
        ("text: '{{ a }}'", "need only a prompt, such as"),
        ("prompt: '{{ a'", "never closed. Add }}"),
        ("input: '{{ a }}'", "/v1/embeddings"),
        ("{url: /v1/embeddings, input: '{{ a }}'}", "inside `body`"),
        ("{system: a, prompt: '{{ a }}'}", "goes in `messages`"),
        ("max_tokens: '{{ a }}'", "exactly one of"),
        ("{prompt: a, max_tokens: '{{ a }}', temperature: 9}", "temperature"),
        ("prompt: '{{ First name }}'", r'row\["First name"\]'),
        ("prompt: '{{ a | uper }}'", "Did you mean 'upper'"),
        ("prompt: '{{ lipsum(9) }}'", "Unknown function"),
        ("prompt: '{% include \"x\" %}'", "not available"),
        ("prompt: a\nmetadata: &a {b: *a}", "over the limits"),
    ],
)
def test_an_invalid_file_is_refused_with_the_cause(tmp_path, content, said):
    (tmp_path / "t.yaml").write_text(content)
    with pytest.raises(TemplateError, match=f"t.yaml.*{said}"):
        load_template(tmp_path / "t.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_as_people_save_it(tmp_path, encoding):
    expected = {"prompt": "😀 ü", "top_p": 1e-05}
    as_json = json.dumps(expected | {"prompt": "😀 {{ a }}"}, indent="\t")
    for content in (as_json, "# Mine\nprompt: 😀 {{ a }} # or {{ b }}\ntop_p: 0.00001\n"):
        (tmp_path / "t").write_text(content, encoding, newline="\r\n")
        assert load_template(tmp_path / "t").render({"a": "ü"}) == expected
