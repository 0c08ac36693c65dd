import pytest

from queue_service.base.yaml_files import YamlFileError, parse_yaml
from queue_service.templates.template import load_template

WORDS = "yes no on off NO y n 1:30 007 010 0b1 1_000 _ 2027-01-04 2027-02-31 = << 01.5".split()  # noqa: SIM905


def test_a_templates_words_reach_the_request_as_they_are_written(tmp_path):
    (tmp_path / "t.yaml").write_text(
        "prompt: '{{ a }}'\ntop_p: 1e-3\nresponse_format:\n  type: json_schema\n"
        f"  json_schema: {{name: on, schema: {{enum: [{', '.join(WORDS)}]}}}}\n"
    )
    request = load_template(tmp_path / "t.yaml").render({"a": "Hi"})
    assert request["response_format"]["json_schema"] == {"name": "on", "schema": {"enum": WORDS}}
    assert request["top_p"] == 0.001


def test_numbers_booleans_and_null_keep_their_types():
    found = parse_yaml(b"[0, -7, 0.5, .5, 0x10, 0o10, true, False, ~]", "it")
    assert repr(found) == "[0, -7, 0.5, 0.5, 16, 8, True, False, None]"


def test_a_merge_may_be_overridden_and_merged_again_but_no_key_repeated():
    text = b"a: &a {x: 1, y: 1}\nb: &b {<<: *a, x: 2}\nc: {<<: *b, y: 3}\n"
    assert parse_yaml(text, "it")["c"] == {"x": 2, "y": 3}
    repeated = text + b"d: {<<: *a, z: hidden, z: 5}"
    with pytest.raises(YamlFileError, match=r"line 4 .* 'z' is given twice\.$"):
        parse_yaml(repeated, "it")
    assert parse_yaml(b"z: 4\nz: 5", "it", last_key_wins=True) == {"z": 5}


@pytest.mark.parametrize("text", [b"a: !!int x", b"a: !!bool x", b"%YAML 1.3\n---\na", b"[[a]]: b"])
def test_whatever_the_library_raises_names_the_file(text):
    with pytest.raises(YamlFileError, match=r"^the file.* is not valid YAML"):
        parse_yaml(text, "the file")


@pytest.mark.parametrize("line", [b"a: You are the #1 expert", b"a: Rate #1: {{ text }}"])
def test_text_that_a_comment_would_cut_is_refused(line):
    with pytest.raises(YamlFileError, match="the # starts a comment"):
        parse_yaml(line, "it")


def test_ordinary_comments_stay_comments():
    text = b"a: 5 #few\nb: Be brief # or not\nc: 'Be brief' #or not\nd: |\n  x y\n #z\n"
    assert parse_yaml(text, "it") == {"a": 5, "b": "Be brief", "c": "Be brief", "d": "x y\n"}
