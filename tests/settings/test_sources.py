import pytest

from queue_service.settings import SettingsError, parse_settings
from tests.support.service import simulated

TEMPLATE = {"prompt": "{{ value.body }}"}


def stage(topic, results_topic):
    return {"topic": topic, "template": TEMPLATE, "results_topic": results_topic}


@pytest.mark.parametrize(
    ("sources", "said"),
    [
        ([{"topic": "a b"}], r"sources\[0\].topic: must be the name of one topic"),
        ([{"topic": ".."}], "name of one topic"),
        ([stage("a", "b\n")], "results_topic: must be the name"),
        ([{"topic": "a"}, {"topic": "a"}], r"sources\[1\].topic: a is listed twice"),
        ([{"topic": "qs.results"}], "service's own"),
        ([stage("a", "qs.accepted")], "results_topic: qs.accepted is one of the service's own"),
        ([stage("a", "a")], "a -> a is a loop"),
        ([stage("z", "a"), stage("a", "b"), stage("b", "a")], "a -> b -> a is a loop"),
        ([stage("a", "b"), {"topic": "b"}], "template: is needed"),
        ([{"topic": "a", "start": "newest"}], "'latest' or 'earliest'"),
        ([{"topic": "a", "result_topic": "b"}], "Did you mean 'results_topic'"),
        ([{"topic": "a", "template": "t.yaml"}], "keys and values"),
        ([{"topic": "a", "template": {"prompt": "{{ value"}}], "template: prompt: Unexpected end"),
        ([{"topic": "a", "template": {"prompt": "{{ body }}"}}], r'written value\["body"\]'),
        ([{"topic": "a", "template": {"text": "{{ value }}"}}], "is not a valid request"),
        ([{"topic": "a", "template": TEMPLATE | {"model": "chta"}}], "Did you mean 'chat'"),
    ],
)
def test_a_faulty_source_is_refused_at_load(sources, said):
    with pytest.raises(SettingsError, match=said):
        parse_settings({"sources": sources, "models": [simulated()]})


def test_sources_may_form_a_chain_and_share_a_results_topic():
    settings = parse_settings({"sources": [stage("a", "b"), stage("b", "c"), stage("d", "c")]})
    assert settings.results_topics == ["b", "c"]
    assert (settings.source("a").tenant, settings.source("a").start) == ("default", "latest")
    assert parse_settings(settings.model_dump()) == settings
