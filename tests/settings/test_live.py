"""Following a settings file, which changes as a ConfigMap's does."""

import asyncio
import itertools
from functools import partial

import pytest

from queue_service.settings import live as live_module
from queue_service.settings import load_settings, loading
from queue_service.settings.live import LiveSettings


@pytest.fixture
async def followed(tmp_path, monkeypatch):
    """The settings, and a function that changes their file and waits for the effect."""
    monkeypatch.setattr(live_module, "POLL_SECONDS", 0.01)
    versions, changed = itertools.count(), asyncio.Event()

    def swap(text):
        (folder := tmp_path / f"..{next(versions)}").mkdir()
        (folder / "settings.yaml").write_text(text)
        (tmp_path / "..new").symlink_to(folder)
        (tmp_path / "..new").rename(tmp_path / "..data")

    async def change(text):
        changed.clear()
        swap(text)
        await asyncio.wait_for(changed.wait(), 30)

    swap("tenants: {a: {weight: 2}}")
    (path := tmp_path / "settings.yaml").symlink_to("..data/settings.yaml")
    live = LiveSettings.following(partial(load_settings, path, {}))
    following = asyncio.create_task(live.follow(changed.set))
    yield live, change
    following.cancel()


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("tenants: {a: {rate: fast}}", "tenants.a.rate"),
        ("tenants: [", "settings.yaml"),
        ("", "is empty"),
    ],
)
async def test_a_faulty_file_changes_nothing_until_it_is_mended(followed, text, said):
    live, change = followed
    await change(text)
    assert (live.current.tenant("a").weight, said in live.problem) == (2, True)
    await change("tenants: {a: {weight: 3}}")
    assert (live.current.tenant("a").weight, live.problem) == (3, None)


async def test_a_setting_that_needs_a_restart_says_so_and_the_rest_holds(followed):
    live, change = followed
    await change("{auth: none, tenants: {a: {weight: 3}}}")
    assert (live.current.auth, live.current.tenant("a").weight) == ("keys", 3)
    assert "`auth` needs a restart" in live.problem
    await change("tenants: {a: {weight: 3}}")
    assert live.problem is None


async def test_an_unforeseen_error_in_loading_does_not_stop_the_following(followed, monkeypatch):
    live, change = followed
    with monkeypatch.context() as patch:
        patch.setattr(loading, "read_yaml", lambda *_: {}["hunter2"])
        await change("tenants: {a: {weight: 3}}")
    assert "KeyError" in live.problem and "hunter2" not in live.problem
    await change("tenants: {a: {weight: 4}}")
    assert (live.current.tenant("a").weight, live.problem) == (4, None)
