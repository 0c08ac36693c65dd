"""A replica's turns for LoRA adapters."""

from queue_service.scheduling.adapters import TURN_SECONDS, AdapterTurns


def test_only_as_many_adapters_as_fit_are_claimed_and_the_base_model_always():
    turns = AdapterTurns("abc", slots=2)
    turns.update({"a": 0, "b": 0, "c": 0, "removed": 0}, 0)
    assert turns.allowed == {"", "a", "b"}


def test_a_slot_passes_on_once_its_turn_is_over_and_its_requests_have_ended():
    turns, wanted, served = AdapterTurns("abc", slots=1), dict.fromkeys("abc", 0), []
    for turn in range(6):
        now = turn * TURN_SECONDS
        turns.update(wanted, now)
        [adapter] = turns.allowed - {""}
        served.append(adapter)
        turns.start(turn, adapter)
        for _ in range(2):
            turns.update(wanted, now + TURN_SECONDS)
            assert turns.allowed == {""}
        turns.end(turn)
    assert "".join(served) == "abcabc"


def test_a_turn_lasts_while_nobody_waits_and_ends_at_once_for_a_higher_priority():
    turns = AdapterTurns("ab", slots=1)
    for now in (0, 100 * TURN_SECONDS):
        turns.update({"a": 0}, now)
        assert turns.allowed == {"", "a"}
    turns = AdapterTurns("ab", slots=1)
    turns.update({"a": 0}, 0)
    for _ in range(2):
        turns.update({"a": 0, "b": 1}, 0)
    assert turns.allowed == {"", "b"}
