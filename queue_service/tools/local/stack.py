"""The local stack's entry points: serve it, download what it needs, or run it for one job."""

import asyncio
import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from pathlib import Path

import psutil

from queue_service.settings import Settings
from queue_service.settings.live import LiveSettings
from queue_service.tools.local import StackError, configuration, ports, say
from queue_service.tools.local.api_key import read_own_key
from queue_service.tools.local.children import POLL_SECONDS, Children, children_of
from queue_service.tools.local.components import Components
from queue_service.tools.local.downloads import download_programs, download_weights
from queue_service.tools.local.folder import DataFolder, FolderInUseError
from queue_service.tools.local.interrupts import Interrupts

SECOND_SIGNAL = "Stopping. A second Ctrl-C skips the wait for running requests."


def serve(
    config: Path | None, data_dir: Path | None, port: int, on_ready: Callable[[str, Settings], None]
) -> None:
    """Run the stack until a signal asks it to stop. `on_ready` gets the URL and the settings."""
    live = LiveSettings.following(lambda on_read: configuration.load(config, on_read))
    settings, interrupts = live.current, Interrupts()

    async def work(components: Components) -> None:
        await components.start()
        components.write_ready_file(config)
        on_ready(components.api.url, settings)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(components.follow(live))
            await components.supervise(on_change=lambda: components.write_ready_file(config))

    with (
        interrupts.caught(),
        _components(settings, DataFolder(data_dir), port, interrupts) as components,
    ):
        interrupts.run(work(components))


def prepare(config: Path | None, data_dir: Path | None) -> None:
    """Download everything that starting needs, without touching the data folder."""
    settings, interrupts = configuration.load(config), Interrupts()

    async def work(children: Children) -> None:
        settings_file = configuration.write(settings, children.folder)
        programs, models = await asyncio.gather(
            download_programs(children, DataFolder(data_dir)),
            download_weights(children, settings, settings_file),
        )
        if missing := [*programs, *(f"the weights of {name!r}" for name in models)]:
            raise StackError(f"Still missing: {', '.join(missing)}. The rest is downloaded.")

    with (
        interrupts.caught(),
        tempfile.TemporaryDirectory() as logs,
        children_of(DataFolder(Path(logs))) as children,
    ):
        interrupts.run(work(children))
    if interrupts.stopping:
        raise KeyboardInterrupt


@contextlib.contextmanager
def running_stack(config: Path | None, data_dir: Path | None, port: int | None) -> Iterator[str]:
    """Yield the URL of the `dev` running on the folder, or of a stack started for this block.

    Inside the block, QS_API_KEY holds the stack's own key, unless the user has set one.
    """
    folder = DataFolder(data_dir)
    with contextlib.ExitStack() as stack:
        is_waiting = False
        while not (url := _url_of_live_dev(folder, config)):
            with contextlib.suppress(FolderInUseError):
                url = stack.enter_context(
                    _temporary_stack(configuration.load(config), folder, port)
                )
                break
            if not is_waiting:
                say(f"Waiting for the stack that is starting, or running a job, in {folder.path}")
                is_waiting = True
            time.sleep(5 * POLL_SECONDS)
        if not os.environ.get("QS_API_KEY") and (key := read_own_key(folder)):
            os.environ["QS_API_KEY"] = key
            stack.callback(os.environ.pop, "QS_API_KEY")
        yield url


@contextlib.contextmanager
def _components(
    settings: Settings, folder: DataFolder, port: int | None, interrupts: Interrupts
) -> Iterator[Components]:
    with children_of(folder) as children:
        # Claim the port only now, since an orphan of the last run may have held it.
        components = Components(
            children, settings, ports.claim(port) if port else ports.free_port()
        )
        try:
            yield components
        finally:
            interrupts.stopping = True
            folder.ready_file.unlink(missing_ok=True)
            say(SECOND_SIGNAL if interrupts.signalled else "Stopping")
            components.stop(lambda: interrupts.hurried)


@contextlib.contextmanager
def _temporary_stack(settings: Settings, folder: DataFolder, port: int | None) -> Iterator[str]:
    """Run a stack on a thread. It writes no dev.json, since other commands can't rely on it."""
    interrupts = Interrupts()
    url: futures.Future[str] = futures.Future()

    async def work(components: Components) -> None:
        await components.start()
        if components.models.has_problem and not components.models.any_ready:
            raise StackError("No model can run. See the errors above.")
        url.set_result(components.api.url)
        await components.supervise(on_change=lambda: None)

    def run() -> None:
        with _components(settings, folder, port, interrupts) as components:
            interrupts.run(work(components))

    with interrupts.caught(raising=True), futures.ThreadPoolExecutor(1) as thread:
        try:
            ended = thread.submit(run)
            while not url.done():
                if futures.wait([ended], timeout=POLL_SECONDS).done:
                    ended.result()
            yield url.result()
        finally:
            interrupts.stopping = True
    ended.result()


def _url_of_live_dev(folder: DataFolder, config: Path | None) -> str | None:
    info = folder.read_ready_file()
    if not (info and folder.is_held() and psutil.pid_exists(info["pids"]["dev"])):
        return None
    say(f"Using the `dev` at {info['url']}" + (f", and not {config}" if config else ""))
    return str(info["url"])
