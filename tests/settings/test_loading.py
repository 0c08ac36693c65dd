import pytest

from queue_service.kafka import producer
from queue_service.settings import SettingsError, load_settings

CLEAN = """\
# Grüße
webhooks: {allow_private: ["127.0.0.1"], give_up_after: 2h}
tenants:
models:
  - name: chat
    weights: some/model
  - name: big
    weights: some/model
    accelerator: {type: L4, count: 2}
    replicas: 3
"""


@pytest.fixture
def load(tmp_path):
    def load(content=CLEAN, **environ):
        path = tmp_path / "settings.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_settings(path, environ)

    return load


def test_the_engine_follows_from_the_accelerator(load):
    settings = load()
    assert [(m.engine.type, m.replicas.max) for m in settings.models] == [
        ("transformers", 1),
        ("vllm", 3),
    ]
    assert settings.webhooks.give_up_after == 7200


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(load, encoding):
    assert load(CLEAN.replace("\n", "\r\n").encode(encoding)) == load()


def test_the_environment_overrides_any_scalar(load):
    settings = load(
        QS_POSTGRES__URL="postgresql+asyncpg://u:p@h/d",
        QS_KAFKA__CREATE_TOPICS="false",
        QS_DEFAULT_MODEL="big",
        QS_MODELS__0__MAX_IN_FLIGHT="7",
        QS_MODELS__1__ENGINE__ARGS__MAX_MODEL_LEN="4096",
        QS_TENANTS__A__MAX_PRIORITY="2",
        QS_WEBHOOKS__ALLOW_PRIVATE='["10.0.0.0/8"]',
        QS_URL="for the SDK",
        QS_SERVICE_HOST="from Kubernetes",
    )
    assert settings.postgres.url.get_secret_value() == "postgresql://u:p@h/d"
    assert (settings.kafka.create_topics, settings.default_model) == (False, "big")
    assert settings.models[0].max_in_flight == 7
    assert settings.models[1].engine.args == {"max_model_len": 4096}
    assert settings.max_priority("a") == 2
    assert [str(network) for network in settings.webhooks.allow_private] == ["10.0.0.0/8"]


@pytest.mark.parametrize(
    ("content", "environ", "said"),
    [
        ("modles: []", {}, "Unknown key 'modles'. Did you mean 'models'?"),
        ("models: [{name: a, wieghts: b}]", {}, "models[0]: Unknown key 'wieghts'"),
        ("models: [{name: a}]", {}, "needs `weights`"),
        ("models: [{name: a, engine: vlm}]", {}, "'vllm'"),
        ("models: [{name: a, weights: b, replicas: {min: 2, max: 1}}]", {}, "min (2) is above max"),
        (CLEAN + "default_model: chta", {}, "Did you mean 'chat'?"),
        (CLEAN + "models: []", {}, "line 11 is not valid YAML: the key 'models' is given twice"),
        ("kafka:\n\ttopic_prefix: a", {}, "line 2"),
        ("- a", {}, "must hold keys and values"),
        ("# caf\xe9".encode("latin-1") + b"\n", {}, "Save it as UTF-8"),
        ("", {"QS_POSTGRES__ULR": "x"}, "postgres: Unknown key 'ulr'. Did you mean 'url'?"),
        (CLEAN, {"QS_MODELS__5__NAME": "x"}, "QS_MODELS__5__NAME does not match any setting"),
        ("models: [{name: a, weights: b, revision: 1.10}]", {}, "string. Put quotes around it."),
        ("engine_config: {model_id: a}", {}, "is a RayLLM model file"),
        ("tenants: {a: {webhook_secrets: [whsec_…]}}", {}, "must be whsec_ and padded base64"),
        ("kafka: {bootstrap_servers: 'SASL_SSL://a:9092'}", {}, "with no scheme"),
        ("kafka: {bootstrap_servers: 'a:9092 b:9092'}", {}, "with commas between"),
        ("kafka: {bootstrap_servers: '[::1]:9092, b:90920'}", {}, "must be HOST:PORT"),
    ],
    ids=range(18),
)
def test_an_error_names_its_cause(load, content, environ, said):
    with pytest.raises(SettingsError) as caught:
        load(content, **environ)
    assert said in str(caught.value)


@pytest.mark.parametrize(
    "content",
    [
        "postgres: {url: 'mysql://u:hidden@h'}",
        "postgres: {url: 'postgresql://u:hidden@h}",
        "postgres: {url: 'postgresql://u:hidden/x@h:1/d'}",
        "postgres: {url: 'postgresql://u:1?hidden@h/d'}",
        "tenants: {a: {webhook_secrets: [hidden]}}",
        "postgres: {url:postgresql://u:hidden@h/d}",
        "kafka:\n  sasl_password: !hidden",
        "kafka:\n  sasl_password: !hidden!x",
        "kafka:\n  sasl_password: *hidden",
    ],
)
def test_an_error_shows_no_secret(load, content):
    with pytest.raises(SettingsError) as caught:
        load(content)
    assert "hidden" not in str(caught.value)


@pytest.mark.parametrize(
    "url",
    ["u:p%2F:x@[::1]:5432/d", "a:1,b:2/d?sslmode=require&user=x@y", "/d?host=/run/postgresql"],
)
def test_postgres_urls_of_every_form_are_taken(load, url):
    settings = load(QS_POSTGRES__URL=f"postgres://{url}\n")
    assert settings.postgres.url.get_secret_value() == f"postgresql://{url}"


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(SettingsError, match=r"absent\.yaml: No such file"):
        load_settings(tmp_path / "absent.yaml", {})


def test_the_environment_reaches_into_a_shorthand(load):
    [model] = load(
        "models: [{name: a, weights: b, engine: vllm, accelerator: L4, replicas: 2}]",
        QS_MODELS__0__ENGINE__ARGS__MAX_NUM_SEQS="8",
        QS_MODELS__0__ACCELERATOR__COUNT="2",
        QS_MODELS__0__REPLICAS__MAX="5",
    ).models
    assert (model.engine.type, model.engine.args) == ("vllm", {"max_num_seqs": 8})
    assert str(model.accelerator) == "2 x L4"
    assert (model.replicas.min, model.replicas.max) == (2, 5)


@pytest.mark.parametrize(("bound", "bounds"), [("min", (0, 1)), ("max", (0, 0))])
def test_a_bound_of_zero_means_the_same_in_the_environment_as_in_the_file(load, bound, bounds):
    overridden = load(**{f"QS_MODELS__0__REPLICAS__{bound.upper()}": "0"})
    written = load(f"models: [{{name: a, weights: b, replicas: {{{bound}: 0}}}}]")
    for settings in (overridden, written):
        assert (settings.models[0].replicas.min, settings.models[0].replicas.max) == bounds


def test_an_override_changes_one_place_where_an_alias_fills_two(load):
    settings = load(
        "models: [{name: a, weights: w, replicas: &few {max: 2}},"
        " {name: b, weights: w, replicas: *few}]",
        QS_MODELS__0__REPLICAS__MAX="9",
    )
    assert [model.replicas.max for model in settings.models] == [9, 2]


def test_an_engines_times_take_a_unit_like_any_other(load):
    [model] = load(
        "models: [{name: a, weights: b, engine: {type: vllm, stall_seconds: 2m}}]"
    ).models
    assert model.engine.stall_seconds == 120


def test_a_switch_still_takes_yes_no_on_and_off(load):
    settings = load(
        "kafka: {create_topics: no, topic_prefix: NO, partitions: 010}\n"
        "tenants: {on: {max_queued: 1_000}}\n"
        "models: [{name: off, weights: b, revision: 2027-01-04, engine: {type: vllm, args: {\n"
        "  enforce_eager: yes, enable_log_requests: Off, more: {think: no, tokens: [no, yes]}}}}]",
        QS_MODELS__0__ENGINE__ARGS__TRUST_REMOTE_CODE="on",
    )
    kafka, [model] = settings.kafka, settings.models
    assert (kafka.create_topics, kafka.topic_prefix, kafka.partitions) == (False, "NO", 10)
    assert settings.tenant("on").max_queued == 1000
    assert (model.name, model.revision) == ("off", "2027-01-04")
    assert model.engine.args == {
        "enforce_eager": True,
        "enable_log_requests": False,
        "more": {"think": False, "tokens": ["no", "yes"]},
        "trust_remote_code": True,
    }


@pytest.mark.parametrize(
    ("value", "servers"),
    [
        ("[::1]:9092", ["[::1]:9092"]),
        ("[::1]:9092,[fe80::2]:9093", ["[::1]:9092", "[fe80::2]:9093"]),
        ('["a:9092","b:9092"]', ["a:9092", "b:9092"]),
        ('["[::1]:9092"]\n', ["[::1]:9092"]),
        ("[a:9092]", ["a:9092"]),
    ],
)
def test_the_service_and_the_producer_read_the_same_servers(load, monkeypatch, value, servers):
    monkeypatch.setenv("QS_KAFKA__BOOTSTRAP_SERVERS", value)
    assert load(QS_KAFKA__BOOTSTRAP_SERVERS=value).kafka.servers == servers
    assert producer._settings(None, None, {}).servers == servers


@pytest.mark.parametrize("text", ["[a]", "{a}", "[INST] {a: b", "a: b #c", "{{ a }}"])
def test_a_variable_that_looks_like_yaml_stays_text_where_text_is_meant(load, text):
    settings = load(
        QS_KAFKA__SECURITY_PROTOCOL="SASL_SSL",
        QS_KAFKA__SASL_MECHANISM="PLAIN",
        QS_KAFKA__SASL_USERNAME=text,
        QS_KAFKA__SASL_PASSWORD=text,
        QS_RAY__ADDRESS=text,
        QS_FILES__URL="s3://bucket",
        QS_FILES__OPTIONS__ACCESS_KEY_ID="id",
        QS_FILES__OPTIONS__SECRET_ACCESS_KEY=text,
        QS_MODELS__1__STOP='["a"]',
        QS_MODELS__1__STOP__0=text,
        QS_MODELS__1__ENGINE__ARGS__CHAT_TEMPLATE="{% if a %}" + text,
    )
    kafka, model = settings.kafka, settings.models[1]
    assert kafka.sasl_username == kafka.sasl_password.get_secret_value() == text
    assert settings.ray.address == settings.files.revealed_options["secret_access_key"] == text
    assert (model.stop[0], model.engine.args) == (text, {"chat_template": "{% if a %}" + text})
