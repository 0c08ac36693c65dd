from hypothesis import given
from hypothesis import strategies as st

from queue_service.engines.transformers.detokenizer import Detokenizer


def decode_bytes(tokens):
    return bytes(tokens).decode(errors="replace")


def pieces(detokenizer, tokens):
    given = [detokenizer.add(token) for token in tokens if not detokenizer.stopped]
    return [*given, detokenizer.flush()]


def test_a_character_comes_out_whole():
    assert pieces(Detokenizer(decode_bytes, []), "a😀".encode()) == ["a", "", "", "", "😀", ""]


def test_text_is_held_only_while_it_may_be_a_stop_string():
    assert pieces(Detokenizer(decode_bytes, ["ab"]), b"xaca") == ["x", "", "ac", "", "a"]


def test_a_leading_space_depends_on_the_prompt():
    def decode(tokens):
        return " ".join(map(str, tokens))

    assert pieces(Detokenizer(decode, []), [1, 2]) == ["1", " 2", ""]
    assert pieces(Detokenizer(decode, [], prompt=[0]), [1, 2]) == [" 1", " 2", ""]


@given(st.binary(max_size=30))
def test_the_pieces_join_to_the_whole_text(tokens):
    assert "".join(pieces(Detokenizer(decode_bytes, []), tokens)) == decode_bytes(tokens)


@given(st.text("abé", max_size=20), st.text("abé", min_size=1, max_size=4))
def test_the_text_ends_before_the_first_stop_string(text, stop):
    detokenizer = Detokenizer(decode_bytes, [stop])
    assert "".join(pieces(detokenizer, text.encode())) == text.partition(stop)[0]
    assert detokenizer.stopped == (stop if stop in text else "")


def test_the_stop_string_that_ends_first_wins_however_the_tokens_fall():
    for tokens in (["abc"], ["a", "b", "c"]):
        assert "".join(pieces(Detokenizer("".join, ["abc", "b"]), tokens)) == "a"
