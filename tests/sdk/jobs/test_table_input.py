"""The requests that a table's rows become, before anything is sent."""

import json
from decimal import Decimal
from enum import StrEnum
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import BaseModel

from queue_service.sdk.jobs.errors import JobError
from queue_service.sdk.jobs.job import Job
from queue_service.sdk.jobs.locations.input_files import InputFiles
from queue_service.sdk.jobs.output_columns import OutputColumns
from queue_service.sdk.jobs.request_input import RequestInput
from queue_service.sdk.jobs.rows.table import TableError
from queue_service.sdk.jobs.table_input import TableInput


def table_input(job):
    return TableInput(job, InputFiles.single(job.input))


def opened(name, content, prompt):
    Path(name).write_text(content)
    Path("t.yaml").write_text(json.dumps({"prompt": prompt}))
    return table_input(Job(Path(name), Path("out.csv"), Path("t.yaml")))


def prompts(rows):
    return [item.failure or json.loads(item.request)["prompt"] for item in rows.items()]


def test_the_whole_row_has_each_column_once_however_the_template_spells_it():
    rows = opened("in.csv", "First Name\nAnn\n", "{{ first_name }} {{ row.FIRST_NAME }} {{ row }}")
    assert (prompts(rows), rows.notes) == (['Ann Ann {"First Name": "Ann"}'], [])


@pytest.mark.parametrize(
    ("prompt", "note"),
    [("Summarise {text}", "uses no column"), ("{{ row }}: {{ text }}", "is the whole row")],
)
def test_a_template_that_may_not_be_what_was_meant_is_refused(prompt, note):
    with pytest.raises(JobError, match=note):
        opened("in.csv", "row,text\n1,Hi\n", prompt)


def rendered(name, template, **options):
    Path("t.yaml").write_text(json.dumps(template))
    rows = table_input(Job(Path(name), Path("out.csv"), Path("t.yaml"), **options))
    return [item.failure or json.loads(item.request) for item in rows.items()]


def test_a_column_used_only_in_a_label_does_not_count_as_used():
    Path("in.csv").write_text("id,text\n1,\n")
    with pytest.raises(JobError, match="uses no column"):
        rendered("in.csv", {"custom_id": "{{ id }}", "prompt": "Summarise {text}"})
    assert rendered("in.csv", {"seed": "{{ id }}", "prompt": "A poem"})[0]["seed"] == 1
    [failure] = rendered("in.csv", {"seed": "{{ id }}", "prompt": "Summarise {{ text }}"})
    assert failure.code == "empty_row"


def test_parameter_columns_without_a_template_are_refused():
    Path("in.jsonl").write_text('{"id": 1, "prompt": "Hi", "max_tokens": 5}')
    with pytest.raises(JobError, match="also has `max_tokens`"):
        table_input(Job(Path("in.jsonl"), Path("out.csv")))


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("Sum up: {{ title }}{{ row['Text'] | trim }}", [None, "Sum up: T"]),
        (
            "Sum up: {{ title | default('') }}{% if text %}{{ text }}{% endif %}",
            [None, "Sum up: T"],
        ),
        ("{{ title or 'Untitled' }}: {{ text }}", [None, "T: "]),
        ("Sum up: {{ text | default('nothing', true) }}", ["Sum up: nothing"] * 2),
        ("{% if text %}{{ text }}{% else %}Say hi{% endif %}", ["Say hi"] * 2),
    ],
)
def test_a_row_whose_used_cells_are_all_empty_fails_unless_there_is_a_fallback(prompt, expected):
    found = prompts(opened("in.csv", "id,title,text\n1,, \n2,T,\n", prompt))
    assert [None if getattr(x, "code", "") == "empty_row" else x for x in found] == expected


def test_text_in_a_condition_means_what_it_spells():
    prompt = "{{ 'paid' if paid else 'open' }}"
    assert prompts(opened("in.csv", "paid\nFalse\n0\nTRUE\n", prompt)) == ["open", "open", "paid"]
    assert prompts(opened("in.jsonl", '{"paid": false}\n{"paid": "0"}', prompt)) == ["open", "open"]


def test_a_possible_thousands_separator_is_not_read_as_a_decimal_point():
    content = "id;price\n1;1.299\n2;1.5\n"
    unclear, clear = prompts(opened("in.csv", content, "{{ price | float }}"))
    assert ("may separate thousands" in unclear.message, clear) == (True, "1.5")
    assert prompts(opened("in.csv", content, "{{ price | string | float }}")) == ["1.299", "1.5"]


def test_a_struct_of_parquet_has_only_its_own_rows_keys():
    def tools(name):
        parameters = {"type": "object", "properties": {name: {"type": "string"}}}
        return [{"type": "function", "function": {"name": "f", "parameters": parameters}}]

    columns = {
        "tools": [tools("city"), tools("sku")],
        "who": [{"name": "Ann"}, {"age": 3}],
        "debt": [Decimal("0.00"), Decimal("1.50")],
    }
    pq.write_table(pa.table(columns), "in.parquet")
    prompt = "{{ who }}|{{ who.name }}|{{ debt if debt }}"
    assert rendered("in.parquet", {"prompt": prompt, "tools": "{{ tools }}"}) == [
        {"prompt": '{"name": "Ann"}|Ann|', "tools": tools("city")},
        {"prompt": '{"age": 3}||1.50', "tools": tools("sku")},
    ]


def test_json_lines_in_a_code_page_need_its_name():
    Path("in.jsonl").write_bytes('{"prompt": "Hi"}\n{"prompt": "Děkuji"}\n'.encode("cp1250"))
    template = {"prompt": "{{ prompt }}"}
    with pytest.raises(TableError, match=r"line 2: .*--encoding"):
        rendered("in.jsonl", template)
    assert rendered("in.jsonl", template, encoding="cp1250")[1] == {"prompt": "Děkuji"}
    files = Path("in.jsonl"), Path("out.jsonl")
    assert (
        "--encoding" in prompts(RequestInput(Job(*files), InputFiles.single(files[0])))[1].message
    )
    job = Job(*files, encoding="cp1250")
    assert prompts(RequestInput(job, InputFiles.single(files[0]))) == ["Hi", "Děkuji"]


def test_a_misspelt_column_of_a_text_file_with_tabs_is_not_the_whole_line():
    content = "id\treview\n1\tGood\n2\tBad\n"
    with pytest.raises(JobError, match="Did you mean 'review'"):
        prompts(opened("in.txt", content, "{{ reveiw }}"))
    assert prompts(opened("in.txt", content, "{{ text }}")) == content.splitlines()


@pytest.mark.parametrize("name", ["in.jsonl", "in.json", "input"])
@pytest.mark.parametrize(
    ("line", "cause"), [('{"q": "b", "q": "c"}', "'q' twice"), ('{"q": "b', "Not JSON")]
)
def test_a_bad_line_of_json_lines_fails_alone_under_any_name(name, line, cause):
    rows = opened(name, f'{{"q": "a"}}\n{line}\n{{"q": "d"}}\n', "{{ q }}")
    first, failure, last = prompts(rows)
    assert (first, last) == ("a", "d")
    assert cause in failure.message
    Path(name).write_text('{"other": 1}')
    with pytest.raises(TableError, match="changed while it was in use"):
        prompts(rows)


def test_the_fields_of_a_pydantic_model_get_their_own_types():
    class Verdict(BaseModel):
        mood: StrEnum("Mood", ["good", "bad"])
        stars: int | None
        either: int | str

    columns = OutputColumns()
    columns.add_request({"prompt": "Hi"}, json.dumps(Verdict.model_json_schema()).encode())
    assert list(columns.kinds(shows_revision=False).values())[4:] == ["string", "integer", "json"]


def test_an_array_that_is_cut_short_is_not_taken_for_json_lines():
    with pytest.raises(TableError, match="cut short"):
        opened("in.json", '[{"q": "a"},\n{"q": "b"}\n', "{{ q }}")


def test_an_empty_cell_that_is_read_with_get_fails_its_row():
    [failure] = prompts(opened("in.csv", "id,text\n1,\n", "Sum up: {{ row.get('text', '') }}"))
    assert failure.code == "empty_row"


def test_a_cell_may_hold_a_list_of_stops():
    Path("in.csv").write_text('q,end\na,"[""x"", ""y""]"\nb,[END]\n')
    requests = rendered("in.csv", {"prompt": "{{ q }}", "stop": "{{ end }}"})
    assert [request["stop"] for request in requests] == [["x", "y"], "[END]"]


def test_a_parquet_map_is_an_object_in_a_template():
    maps = [[("city", 1)], [], [("k", 1), ("k", 2)]]
    times = [[("at", 1)], [], []]
    columns = {
        "id": [1, 2, 3],
        "m": pa.array(maps, pa.map_(pa.string(), pa.int32())),
        "t": pa.array(times, pa.map_(pa.string(), pa.timestamp("ns"))),
    }
    pq.write_table(pa.table(columns), "in.parquet")
    requests = rendered("in.parquet", {"prompt": "{{ id }} {{ m }} {{ t.at | default('-') }}"})
    assert [request["prompt"] for request in requests] == [
        '1 {"city": 1} 1970-01-01T00:00:00.000000001',
        "2 {} -",
        '3 [["k", 1], ["k", 2]] -',
    ]
