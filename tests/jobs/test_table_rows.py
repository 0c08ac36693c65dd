"""What a table's rows ask, before anything is sent."""

import json
from enum import StrEnum
from pathlib import Path

import pytest
from pydantic import BaseModel

from queue_service.jobs.columns import Columns
from queue_service.jobs.errors import JobError
from queue_service.jobs.forms import Job
from queue_service.jobs.table_rows import TableRows
from queue_service.rows.errors import TableError


def opened(name, content, prompt):
    Path(name).write_text(content)
    Path("t.yaml").write_text(json.dumps({"prompt": prompt}))
    return TableRows(Job(Path(name), Path("out.csv"), Path("t.yaml")))


def prompts(rows):
    return [item.fault or json.loads(item.request)["prompt"] for item in rows.items()]


def test_the_whole_row_has_each_column_once_however_the_template_spells_it():
    rows = opened("in.csv", "First Name\nAnn\n", "{{ first_name }} {{ row.FIRST_NAME }} {{ row }}")
    assert (prompts(rows), rows.notes) == (['Ann Ann {"First Name": "Ann"}'], [])


@pytest.mark.parametrize(
    ("prompt", "note"),
    [("Summarise {text}", "uses no column"), ("{{ row }}: {{ text }}", "is the whole row")],
)
def test_a_template_that_may_not_be_what_was_meant_is_noted(prompt, note):
    [said] = opened("in.csv", "row,text\n1,Hi\n", prompt).notes
    assert note in said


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
    first, fault, last = prompts(rows)
    assert (first, last) == ("a", "d")
    assert cause in fault.message
    Path(name).write_text('{"other": 1}')
    with pytest.raises(TableError, match="changed while it was in use"):
        prompts(rows)


def test_the_fields_of_a_pydantic_model_get_their_own_types():
    class Verdict(BaseModel):
        mood: StrEnum("Mood", ["good", "bad"])
        stars: int | None
        either: int | str

    columns = Columns()
    columns.see({"prompt": "Hi"}, json.dumps(Verdict.model_json_schema()).encode())
    assert list(columns.kinds().values())[3:] == ["string", "integer", "json"]


def test_an_array_that_is_cut_short_is_not_taken_for_json_lines():
    with pytest.raises(TableError, match="cut short"):
        opened("in.json", '[{"q": "a"},\n{"q": "b"}\n', "{{ q }}")
