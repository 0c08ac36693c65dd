import pytest

from queue_service.protocol.transcript import DivergedError, Transcript


@pytest.fixture
def restarted():
    transcript = Transcript()
    assert transcript.add("one two") == "one two"
    transcript.reset()
    return transcript


def test_text_that_is_repeated_after_a_reset_is_skipped(restarted):
    assert [restarted.add(text) for text in ("one", " two three")] == ["", " three"]
    restarted.finish()


def test_other_text_after_a_reset_is_an_error(restarted):
    with pytest.raises(DivergedError):
        restarted.add("one 2")


def test_a_shorter_answer_after_a_reset_is_an_error(restarted):
    restarted.add("one")
    with pytest.raises(DivergedError):
        restarted.finish()
