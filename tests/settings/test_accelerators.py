import pytest
from ray._private.accelerators import tpu

from queue_service.settings import SettingsError, parse_settings, topologies
from tests.support.service import simulated


def load(accelerator):
    return (
        parse_settings({"models": [simulated() | {"accelerator": accelerator}]})
        .models[0]
        .accelerator
    )


def test_the_slices_that_we_know_are_rays():
    rays = {f"TPU-{kind.upper()}": known for kind, known in tpu.VALID_TPU_TOPOLOGY.items()}
    assert {kind: set(known) for kind, known in topologies.TOPOLOGIES.items()} == rays
    for kind, known in topologies.TOPOLOGIES.items():
        for topology in known:
            accelerator = load({"type": kind, "topology": topology})
            assert accelerator.per_host == tpu.get_chips_per_host(topology, kind[4:])


def test_a_topology_gives_the_chips_and_the_hosts_however_it_is_spelt():
    slice_ = load({"type": "tpu-v5e", "topology": "4 X 8"})
    assert (str(slice_), slice_.count) == ("TPU-V5LITEPOD 4x8 on 8 hosts", 32)
    assert load(slice_.model_dump()) == slice_


@pytest.mark.parametrize(
    ("accelerator", "words"),
    [
        ({"type": "TPU-V6E", "topology": "3x3"}, "It has 1x1, 2x2, 2x4, 4x4"),
        ({"type": "TPU-V4", "topology": "4x4"}, "has no topology"),
        ({"type": "TPU-V6E", "topology": 16}, "has no topology"),
        ({"type": "TPU-V6F", "topology": "4x4"}, "TPU-V6E"),
        ({"type": "TPU-V6E", "topology": "4x4", "count": 4}, "count 16"),
        ({"type": "TPU-V6E", "count": 16}, "needs a topology"),
        ({"type": "TPU-V6E", "count": 3}, "1, 2, 4 or 8"),
        ({"type": "L4", "topology": "4x4"}, "is for a TPU"),
        ({"count": 6, "hosts": 4}, "evenly"),
        ({"count": 128}, "set hosts"),
        ({"type": "NVIDIA L4"}, "accelerator.type"),
        ({"labels": {"a b": "c"}}, "not a valid label name"),
        ({"labels": {"zone": "in(a"}}, "must be a value"),
        ({"resources": {"GPU": 1}}, "use count"),
    ],
)
def test_what_cannot_be_is_refused_at_load(accelerator, words):
    with pytest.raises(SettingsError, match=words):
        load(accelerator)
