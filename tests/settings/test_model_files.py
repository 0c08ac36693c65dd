"""Entries of `models` that are paths, in our format and in RayLLM's."""

import subprocess
import sys

import pytest
import yaml

from queue_service.settings import SettingsError, load_settings
from queue_service.tools.local import configuration
from queue_service.tools.local.folder import DataFolder
from tests.support.model_files import RAYLLM

OURS = """\
name: team/helper
weights: org/weights
engine: {args: {max_model_len: 1024, dtype: half, hf_overrides: {rope_theta: 500.0}}}
accelerator: {count: 2, cpus: 6, resources: {accelerator_type_l4: 0.02}}
replicas: {min: 0, initial: 2, max: 6, target_in_flight: 10, up_delay: 0, down_delay: 2m}
max_in_flight: 32
prompt_format:
  system: "S: {instruction}\\n"
  user: "U: {instruction}\\n"
  assistant: "A: {instruction}\\n"
  trailing_assistant: "A: "
stop: ["U:", 7]
"""


@pytest.fixture
def load(tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "settings.yaml").write_text("models: [models/one.yaml]")

    def load(text, **environ):
        (tmp_path / "models/one.yaml").write_text(text)
        return load_settings(tmp_path / "settings.yaml", environ)

    return load


def test_a_rayllm_file_is_only_a_translation(load):
    assert load(RAYLLM).model_dump() == load(OURS).model_dump()


def test_keys_with_no_effect_are_named_once_on_the_command_line(load, tmp_path):
    load(RAYLLM + "typo: 1")
    program = (
        "import sys, pathlib; from queue_service.settings import load_settings;"
        "[load_settings(pathlib.Path(sys.argv[1])) for _ in range(2)]"
    )
    words = [sys.executable, "-c", program, tmp_path / "settings.yaml"]
    (warning,) = subprocess.run(words, capture_output=True, text=True).stderr.splitlines()
    named = warning.partition("here: ")[2].rstrip(".").split(", ")
    assert {key.rpartition(".")[2] for key in named} == {
        *("typo", "smoothing_factor", "swap_space", "worker_use_ray"),
        "stopping_sequences that are lists",
    }


def test_devs_copy_of_the_settings_needs_no_model_file(load, tmp_path):
    settings = load(RAYLLM)
    folder = DataFolder(tmp_path / "data")
    with folder.held():
        copy = configuration.write(settings, folder)
    (tmp_path / "models/one.yaml").unlink()
    assert load_settings(copy, {}).models == settings.models


def test_the_environment_overrides_what_a_file_says(load):
    (model,) = load(RAYLLM, QS_MODELS='["models/one.yaml"]', QS_MODELS__0__REPLICAS__MAX="9").models
    assert (model.replicas.max, model.replicas.initial) == (9, 2)


def test_spread_workers_share_tensors_across_hosts(load):
    (model,) = load(RAYLLM.replace("STRICT_PACK", "STRICT_SPREAD")).models
    assert (model.accelerator.hosts, model.accelerator.cpus) == (2, 3)
    assert model.engine.args["tensor_parallel_size"] == 2


def test_what_a_file_leaves_out_has_rayllms_default(load):
    config = {"model_id": "org/e5", "type": "EmbeddingEngine", "generation": None}
    (model,) = load(yaml.safe_dump({"engine_config": config})).models
    assert (model.weights, model.accelerator.count, model.replicas.max) == ("org/e5", 1, 1)
    assert model.engine.args == {"max_model_len": 512, "runner": "pooling"}


def test_a_mirror_no_gpu_and_a_model_that_is_turned_off(load):
    mirrored = RAYLLM.replace("  type:", "  s3_mirror_config: {bucket_uri: 's3://b/m'}\n  type:")
    assert load(mirrored).models[0].weights == "s3://b/m"
    on_cpu = RAYLLM.replace("gpus_per_worker: 1", "gpus_per_worker: 0")
    assert load(on_cpu).models[0].engine.type == "transformers"
    assert load(RAYLLM + "enabled: false").models == []


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (RAYLLM.replace("VLLMEngine", "TRTLLMEngine"), "engine_config.type must be"),
        (RAYLLM.replace("num_workers: 2", "num_workers: two"), "num_workers must be a number"),
        (RAYLLM.replace("min_replicas: 0", "min_replicas: 7"), r"min \(7\) is above max"),
        ("engine_config: [a]", "engine_config must hold keys"),
        (OURS + "wieghts: a", "Did you mean 'weights'"),
        (OURS + "name: again", "given twice"),
        ("", "must hold one model"),
    ],
)
def test_an_error_names_the_file_and_the_cause(load, text, cause):
    with pytest.raises(SettingsError, match=cause) as error:
        load(text)
    assert "models/one.yaml" in str(error.value)
