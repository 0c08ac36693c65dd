"""Text that spells a number or a boolean gets that meaning, or the rendering fails."""

import pytest

from queue_service.templates import Cell, Template, TemplateError


def prompt(expression, a, b=""):
    variables = {name: Cell(v) if type(v) is str else v for name, v in {"a": a, "b": b}.items()}
    return Template({"prompt": f"{{{{ {expression} }}}}"}).render(variables)["prompt"]


@pytest.mark.parametrize(
    ("expression", "cells", "expected"),
    [
        ("a | float", [" 1299.50 "], "1299.5"),
        ("a | replace(',', '') | float", ["1,299.00"], "1299.0"),
        ("a | int", ["12345678901234567891.0"], "12345678901234567891"),
        ("a | join(', ') ~ b.lang", ['["x", "y"]', '{"lang": "de"}'], "x, yde"),
        (
            "[a | length, a[0], a | last, b.get('n')]",
            ['["x", "y"]', '{"n": 1}'],
            '[2, "x", "y", 1]',
        ),
        ("['ship' in a, 1 if b else 0]", ['["shipping"]', "[]"], "[false, 0]"),
        ("a ~ b[0]", ['{"n":  1}', "[draft] Hi"], '{"n":  1}['),
        ("a | int(base=16)", ["ff"], "255"),
        ("[a | float(-1), b | int(default=7)]", ["N/A", None], "[-1, 7]"),
        ("[a | round(1), b | abs]", ["2.46", "-3"], "[2.5, 3]"),
        ("[a | round, b | round(2), 1250.0 | round(-2)]", ["2.5", 2.675], "[3.0, 2.68, 1300.0]"),
        ("a | striptags", ["<b>1</b> < 2 and 3 > 2"], "1 < 2 and 3 > 2"),
        ("a.split(';') | sum", ["9;10"], "19"),
        ("a.split(';') | map('int') | max", ["9;10"], "10"),
        ("a.split(';') | sort | join", ["b;C;a1"], "a1bC"),
        ("[a | default('x', true), b | default('x', true)]", ["0", False], '["0", false]'),
        ("[a | default('x', true), b | default('x', true)]", [" ", float("nan")], '["x", "x"]'),
        *(("1 if a else 0", [cell], "0") for cell in ("False", " FALSE", "0", "0.0", "", " ")),
        *(("1 if a else 0", [cell], "1") for cell in ("True", "yes", "10", "0.5", "No way")),
        ("[not a | trim, not a.lower()]", [" FALSE "], "[true, true]"),
        (
            "[a == 5, 5 != a, a in [4, 5], a > 10, 1 < a <= 5]",
            ["5"],
            "[true, false, true, false, true]",
        ),
        ("[a == true, b is false, b == 'no']", ["TRUE", "no"], "[true, true, true]"),
        (
            "[a == 5, a is number, b is number, b is even]",
            ["N/A", "4"],
            "[false, false, true, true]",
        ),
        ("[a is none, b is none]", ["", "x"], "[true, false]"),
        ("{5: 'good'}.get(a, 'other')", ["5"], "good"),
        ("a | selectattr('n', 'gt', 9) | list", [[{"n": "10"}, {"n": "9"}]], '[{"n": "10"}]'),
        ("[a < b, 'x' in 'axe']", ["2024-09-30", "2024-10-01"], "[true, true]"),
        ("a if a else 'unknown'", ["N/A"], "N/A"),
        ("a + '-' + b", ["1", "2"], "1-2"),
        ("[a or 'unknown', b or 'unknown']", ["0", " "], '["0", "unknown"]'),
        ("[a or 'unknown', b or 'unknown']", ["NO", None], '["NO", "unknown"]'),
        ("['in ' ~ a if a, b ~ '% off' if b]", ["NO", "0"], '["in NO", null]'),
        ("[a is number, b is number]", ["2024-01-02", "1,299"], "[false, false]"),
        ("['$' + a, a ~ b, '-' * 2]", ["1", "2"], '["$1", "12", "--"]'),
    ],
)
def test_text_means_what_it_spells(expression, cells, expected):
    assert prompt(expression, *cells) == expected


@pytest.mark.parametrize(
    ("expression", "cells", "said"),
    [
        *(
            (f"a | {name}", [cell], "not a plain number")
            for name in ("float", "int", "round", "abs")
            for cell in ("1,299.00", "N/A", "$5", "nan", "1_000", "4,7")
        ),
        ("a | float", [""], "empty value"),
        ("a | int", [None], "empty value"),
        ("a | float", ["1e999"], "too large"),
        ("a | float(0)", ["1,299.00"], "not a plain number"),
        ("a == 1299", ["1,299"], "not a plain number"),
        ("a > 5", ["N/A"], "not a plain number"),
        *(("1 if a else 0", [cell], "true or as false") for cell in ("no", "NO", "N/A", "off")),
        ("'paid' if a", ["no"], "true or as false"),
        ("a + c", ["x"], "Unknown name 'c'"),
        ("a + '1'", ["1"], "needs numbers"),
        ("a < '2024-06-01'", [""], "empty value"),
        ("a > b", ["9", "10"], "ordered by its letters"),
        ("a > b", ["9 kg", "10 kg"], "ordered by its letters"),
        ("a < '01/01/2024'", ["12/31/2023"], "ordered by its letters"),
        ("[a, b] | max", ["9", "10"], "ordered by its letters"),
        ("a | sort(attribute='n')", [[{"n": "9"}, {"n": "10"}]], "ordered by its letters"),
        ("{'x': a, 'y': b} | dictsort(by='value')", ["9", "10"], "ordered by its letters"),
        ("a + b", ["1", "2"], "needs numbers"),
        ("a + b", ["N/A", "2"], "needs numbers"),
        ("a * 2", ["5"], "needs numbers"),
        ("a * 2", [""], "needs numbers"),
        ("a / 2", ["5"], "needs numbers"),
        ("a | join(', ')", ["['x', 'y']"], "not a list"),
        ("a | length", ["['x', 'y']"], "not a list"),
        ("a.lang | default('en')", ["{'lang': 'de'}"], "not a list or an object"),
        ("a == b", ["1.50", "1.5"], "equal as numbers"),
        ("a | float * 10", ["1e308"], "infinite"),
        ("range(a) | list", ["3"], "convert a number"),
        ("a | max", ["123"], "not a list"),
        ("c | items | list", [""], "Unknown name 'c'"),
    ],
)
def test_text_whose_meaning_is_unclear_fails(expression, cells, said):
    with pytest.raises(TemplateError, match=said):
        prompt(expression, *cells)


def test_a_loop_does_not_go_through_the_characters_of_text():
    template = Template({"prompt": "Tags:{% for tag in tags %} {{ tag }}{% endfor %}"})
    assert template.render({"tags": Cell("")}) == {"prompt": "Tags:"}
    with pytest.raises(TemplateError, match="not a list"):
        template.render({"tags": "red, blue"})


def test_a_condition_that_only_leaves_out_empty_text_prints_any_word():
    template = Template({"prompt": "Ship{% if to %} to {{ to | upper }}{% endif %}."})
    prompts = [template.render({"to": Cell(cell)})["prompt"] for cell in ("no", "", "False")]
    assert prompts == ["Ship to NO.", "Ship.", "Ship."]
