"""The three ways to use the local stack: serve, prepare, or borrow it for one job."""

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
from queue_service.tools.local import StackError, configuration, ports, say
from queue_service.tools.local.children import POLL_SECONDS, Children, children_of
from queue_service.tools.local.components import Parts
from queue_service.tools.local.downloads import download_programs, download_weights
from queue_service.tools.local.folder import DataFolder, FolderInUseError
from queue_service.tools.local.interrupts import Interrupts
from queue_service.tools.local.own_key import read_own_key

SECOND_SIGNAL = "Stopping. A second Ctrl-C skips the wait for running requests."


def serve(
    config: Path | None, data_dir: Path | None, port: int, on_ready: Callable[[str, Settings], None]
) -> None:
    """Run the stack until a signal asks it to stop. `on_ready` gets the URL and the settings."""
    settings, interrupts = configuration.load(config), Interrupts()

    async def work(parts: Parts) -> None:
        await parts.start()
        parts.write_ready_file(config)
        on_ready(parts.api.url, settings)
        await parts.keep(on_change=lambda: parts.write_ready_file(config))

    with interrupts.caught(), _parts(settings, DataFolder(data_dir), port, interrupts) as parts:
        interrupts.run(work(parts))


def prepare(config: Path | None, data_dir: Path | None) -> None:
    """Download all that a start would, and leave the data folder alone."""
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
    """The URL of the `dev` that holds the folder, or of a stack that lasts as long as the block.

    Within the block, clients find the stack's own key in QS_API_KEY, unless the user has set one.
    """
    folder = DataFolder(data_dir)
    with contextlib.ExitStack() as stack:
        is_waiting = False
        while not (url := _url_of_live_dev(folder, config)):
            with contextlib.suppress(FolderInUseError):
                url = stack.enter_context(_borrowed(configuration.load(config), folder, port))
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
def _parts(
    settings: Settings, folder: DataFolder, port: int | None, interrupts: Interrupts
) -> Iterator[Parts]:
    with children_of(folder) as children:
        # Only now, since an orphan of the last run may have held it.
        parts = Parts(children, settings, ports.claim(port) if port else ports.free_port())
        try:
            yield parts
        finally:
            interrupts.stopping = True
            folder.ready_file.unlink(missing_ok=True)
            say(SECOND_SIGNAL if interrupts.signalled else "Stopping")
            parts.stop(lambda: interrupts.hurried)


@contextlib.contextmanager
def _borrowed(settings: Settings, folder: DataFolder, port: int | None) -> Iterator[str]:
    """A stack on a thread. It writes no dev.json, as others could not count on it to stay."""
    interrupts = Interrupts()
    url: futures.Future[str] = futures.Future()

    async def work(parts: Parts) -> None:
        await parts.start()
        if parts.models.has_trouble and not parts.models.any_ready:
            raise StackError("No model can run, for the causes above.")
        url.set_result(parts.api.url)
        await parts.keep(on_change=lambda: None)

    def run() -> None:
        with _parts(settings, folder, port, interrupts) as parts:
            interrupts.run(work(parts))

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
    facts = folder.read_ready_file()
    if not (facts and folder.is_held() and psutil.pid_exists(facts["pids"]["dev"])):
        return None
    say(f"Using the `dev` at {facts['url']}" + (f", and not {config}" if config else ""))
    return str(facts["url"])
