"""What a caller can do with one request, blocking or not."""

from typing import TYPE_CHECKING, Any

from queue_service.sdk.operations import answered
from queue_service.status import Status

if TYPE_CHECKING:
    from queue_service.sdk.async_client import AsyncClient
    from queue_service.sdk.client import Client


class Handle:
    """A submitted request. Only its `id` needs keeping: `Client.get` makes a handle from it."""

    def __init__(self, client: "Client", request_id: str) -> None:
        self._client = client
        self.id = request_id

    def status(self) -> Status:
        return self._client._run(self._client._operations.status(self.id))

    def wait(self, timeout: float | None = None) -> Status:
        """Return the status once the request has ended in any way, or raise `WaitTimeoutError`."""
        return self._client._run(self._client._operations.wait(self.id, timeout))

    def result(self, timeout: float | None = None) -> Status:
        """Like `wait`, but raise `RequestFailedError` unless the request succeeded."""
        return answered(self.wait(timeout))

    def cancel(self) -> Status:
        """Stop the request. One that has ended stays as it is; a pending one ends on arrival."""
        return self._client._run(self._client._operations.cancel(self.id))

    def retry(self, /, **changes: Any) -> "Handle":
        """Submit this ended request anew. `changes` replace its fields, and None removes one."""
        status = self._client._run(self._client._operations.retry(self.id, changes))
        return self._client.get(status.id)

    def redeliver(self) -> Status:
        """Have this ended request's webhook sent again."""
        return self._client._run(self._client._operations.redeliver(self.id))

    def erase(self) -> None:
        """Remove the request and its answer for good, in any state."""
        self._client._run(self._client._operations.erase(self.id))

    def __repr__(self) -> str:
        return f"Handle({self.id!r})"


class AsyncHandle:
    def __init__(self, client: "AsyncClient", request_id: str) -> None:
        self._client = client
        self.id = request_id

    async def status(self) -> Status:
        return await self._client._run(self._client._operations.status(self.id))

    async def wait(self, timeout: float | None = None) -> Status:
        return await self._client._run(self._client._operations.wait(self.id, timeout))

    async def result(self, timeout: float | None = None) -> Status:
        return answered(await self.wait(timeout))

    async def cancel(self) -> Status:
        return await self._client._run(self._client._operations.cancel(self.id))

    async def retry(self, /, **changes: Any) -> "AsyncHandle":
        status = await self._client._run(self._client._operations.retry(self.id, changes))
        return self._client.get(status.id)

    async def redeliver(self) -> Status:
        return await self._client._run(self._client._operations.redeliver(self.id))

    async def erase(self) -> None:
        await self._client._run(self._client._operations.erase(self.id))

    def __repr__(self) -> str:
        return f"AsyncHandle({self.id!r})"
