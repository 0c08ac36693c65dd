"""A bad limit, alias or adapter is refused when the settings load, with the key's name."""

import json
from datetime import UTC, datetime

import pytest

from queue_service.settings import SettingsError, load_settings, parse_settings
from queue_service.settings.tenants import Budget

CHAT = {"name": "chat", "engine": "simulated"}
LORA = {"peft_type": "LORA", "r": 4, "lora_alpha": 8}


@pytest.mark.parametrize(
    ("limits", "said"),
    [
        ({"rate": 600}, "tenants.legal.rate: must be requests per"),
        ({"rate": "0/min"}, "tenants.legal.rate"),
        ({"rate": "600/fortnight"}, "tenants.legal.rate"),
        ({"budget": {}}, "tenants.legal.budget: needs exactly one"),
        ({"budget": {"tokens": 1, "cost": 1}}, "tenants.legal.budget: needs exactly one"),
        ({"budget": {"tokens": -1}}, "tenants.legal.budget.tokens"),
        ({"budget": {"tokens": 1, "per": "year"}}, "tenants.legal.budget.per"),
        ({"budget": {"cost": 5}}, "tenants.legal.budget.cost: 'chat' needs an entry in `prices`"),
        ({"budget": {"tokens": 1, "webhook": "http://10.0.0.1/"}}, "budget.webhook: .*private"),
        ({"models": ["chta"]}, "tenants.legal.models: .*'chat'"),
    ],
)
def test_a_bad_limit(limits, said):
    with pytest.raises(SettingsError, match=said):
        parse_settings({"models": [CHAT], "tenants": {"legal": limits}})


def test_a_source_may_not_name_a_model_that_its_tenant_is_denied():
    source = {"topic": "a", "tenant": "legal", "template": {"prompt": "Hi", "model": "large"}}
    document = {"models": [CHAT, CHAT | {"name": "large"}], "sources": [source]}
    with pytest.raises(SettingsError, match=r"sources\[0\].template: .*tenants.legal.models"):
        parse_settings(document | {"tenants": {"legal": {"models": ["chat"]}}})
    assert parse_settings(document | {"tenants": {"legal": {"models": ["large"]}}})


def test_usage_must_be_kept_for_a_budgets_whole_period():
    def parse(per):
        tenants = {"legal": {"budget": {"tokens": 1, "per": per}}}
        return parse_settings({"tenants": tenants, "retention": {"usage": "30d"}})

    assert parse("week")
    with pytest.raises(SettingsError, match=r"tenants.legal.budget: .*retention.usage.* 31d"):
        parse("month")


def test_each_pool_of_a_model_has_all_its_adapters():
    pool = CHAT | {"adapters": {"sql": "/nowhere/sql"}}
    assert parse_settings(
        {"models": [pool, pool, CHAT | {"name": "other"}], "default_model": "chat"}
    )
    with pytest.raises(SettingsError, match=r"models\[1\].adapters: needs 'sql'"):
        parse_settings({"models": [pool, CHAT]})


def test_one_name_stands_for_one_thing():
    with pytest.raises(SettingsError, match="'chat'"):
        parse_settings({"models": [CHAT, CHAT | {"name": "other", "aliases": ["chat"]}]})


def load_with_adapter(folder, config):
    (folder / "sql").mkdir()
    (folder / "sql/adapter_model.safetensors").touch()
    if config is not None:
        (folder / "sql/adapter_config.json").write_text(json.dumps(config))
    entry = {"name": "chat", "weights": "org/model", "adapters": {"sql": "./sql"}}
    (folder / "settings.yaml").write_text(json.dumps({"models": [entry]}))
    return load_settings(folder / "settings.yaml")


def test_an_adapters_path_is_relative_to_the_file(tmp_path):
    assert load_with_adapter(tmp_path, LORA).models[0].adapters == {"sql": str(tmp_path / "sql")}


def test_an_adapter_that_this_host_cannot_look_at_is_left_to_the_replicas():
    adapters = {"sql": f"/{'a' * 300}/sql"}  # It raises as a folder without permission does.
    entry = {"name": "chat", "weights": "org/model", "adapters": adapters}
    assert parse_settings({"models": [entry]}).models[0].adapters == adapters


@pytest.mark.parametrize(
    ("config", "said"),
    [
        (None, "has no adapter_config.json"),
        (LORA | {"peft_type": "IA3"}, "not a LoRA adapter"),
        (LORA | {"r": "4"}, "needs `r`"),
        (LORA | {"use_dora": True}, "uses `use_dora`"),
        (LORA | {"bias": "all"}, "uses `bias`"),
        (LORA | {"init_lora_weights": "pissa_niter_4"}, "uses `init_lora_weights: 'pissa"),
        (LORA | {"init_lora_weights": "olora"}, "uses `init_lora_weights: 'olora"),
    ],
)
def test_a_bad_adapter(tmp_path, config, said):
    with pytest.raises(SettingsError, match=f"adapters.sql: .*{said}"):
        load_with_adapter(tmp_path, config)


@pytest.mark.parametrize(
    ("per", "days"),
    [
        ("day", ["2026-12-31", "2027-01-01"]),
        ("week", ["2026-12-28", "2027-01-04"]),
        ("month", ["2026-12-01", "2027-01-01"]),
    ],
)
def test_a_period_follows_the_calendar(per, days):
    period = Budget(tokens=1, per=per).period(datetime(2026, 12, 31, 23, 59, tzinfo=UTC))
    assert [moment.isoformat() for moment in period] == [f"{d}T00:00:00+00:00" for d in days]
