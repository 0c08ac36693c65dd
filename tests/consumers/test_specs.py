import shutil
import subprocess
import sys

from queue_service.consumers import specs
from queue_service.settings import parse_settings
from tests.support import ROOT
from tests.support.service import simulated


def pools(*models, **settings):
    return specs.pools(parse_settings({"models": list(models)} | settings))


def versions(*models, **settings):
    return [pool.version for pool in pools(*models, **settings)]


def test_two_pools_that_are_alike_have_their_own_replicas():
    assert len(set(versions(simulated(), simulated()))) == 2


def test_only_a_change_that_concerns_a_replica_is_a_new_version():
    [version] = versions(simulated())
    others = {"webhooks": {"timeout": 1}, "workers": {"turn": 5}, "prices": {"chat": {"input": 1}}}
    assert version in versions(simulated() | {"replicas": 2}, simulated("b"), **others)
    assert version not in versions(simulated(slots=1))
    assert version not in versions(simulated() | {"revision": "2"})
    assert version not in versions(simulated(), postgres={"url": "postgresql://elsewhere"})


def test_allowing_token_ids_restarts_intake_and_reloads_no_model():
    before, after = (simulated() | {"allow_token_ids": allowed} for allowed in (False, True))
    assert versions(before) == versions(after)
    assert specs.service_specs(parse_settings({"models": [before]})) != specs.service_specs(
        parse_settings({"models": [after]})
    )


def test_new_code_gives_every_actor_a_new_name(tmp_path):
    root, package = ROOT, tmp_path / "queue_service"
    shutil.copytree(root / "queue_service", package)
    shutil.copytree(root / "consumers", package / "consumers")
    program = (
        "from queue_service.consumers import specs;"
        "from queue_service.settings import parse_settings;"
        "s = parse_settings({'models': [{'name': 'm', 'engine': 'simulated'}]});"
        "print(*(p.name for p in specs.service_specs(s)), specs.replica_name(specs.pools(s)[0], 0))"
    )

    def names():
        return set(subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path).split())

    before = names()
    assert names() == before
    with (package / "consumers/actor.py").open("a") as source:
        source.write("# A later commit\n")
    assert names().isdisjoint(before)


def test_a_replicas_name_gives_its_model_and_version_back():
    [pool] = pools(simulated("org/llama-3-8b"))
    name = specs.replica_name(pool, 12)
    assert specs.model_and_version(name) == ("org/llama-3-8b", pool.version)
    assert {specs.model_and_version(p.name) for p in specs.service_specs(parse_settings({}))} == {
        ("", "")
    }


def test_vllm_is_told_the_media_hosts():
    [pool] = pools({"name": "m", "weights": "w", "engine": "vllm"}, media_hosts=["A.example"])
    assert pool.model.engine.args == {"allowed_media_domains": ["a.example"]}
