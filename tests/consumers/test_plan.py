import pytest

from queue_service.consumers.plan import plan
from queue_service.settings import parse_settings
from tests.service import simulated


def replicas(*models, **settings):
    posts = plan(parse_settings({"models": list(models)} | settings))
    return {post.name: post for post in posts if post.role == "replica"}


def test_each_pool_gets_its_own_replicas():
    pools = [simulated() | {"replicas": n} for n in (2, 1, {"min": 0, "max": 4}, 0)]
    assert len(replicas(*pools)) == 4


def test_only_a_change_that_concerns_a_replica_renames_it():
    [name] = replicas(simulated())
    assert name in replicas(simulated() | {"replicas": 2}, simulated("b"), webhooks={"timeout": 1})
    assert name not in replicas(simulated(slots=1))
    assert name not in replicas(simulated(), postgres={"url": "postgresql://elsewhere"})


@pytest.mark.parametrize(
    ("accelerator", "wanted"),
    [
        ({"type": "L4", "count": 2}, {"num_gpus": 2, "accelerator_type": "L4"}),
        ({}, {"num_gpus": 1, "accelerator_type": None}),
        ({"type": "TPU-V6E", "count": 4}, {"resources": {"TPU": 4}, "accelerator_type": "TPU-V6E"}),
    ],
)
def test_a_replica_asks_for_its_accelerator(accelerator, wanted):
    [post] = replicas({"name": "m", "weights": "w", "accelerator": accelerator}).values()
    assert post.resources == {"num_cpus": 0} | wanted


def test_vllm_is_told_the_media_hosts():
    [post] = replicas(
        {"name": "m", "weights": "w", "engine": "vllm"}, media_hosts=["A.example"]
    ).values()
    assert post.model.engine.args == {"allowed_media_domains": ["a.example"]}
