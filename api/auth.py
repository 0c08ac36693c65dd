"""Who is calling."""

from typing import Annotated

from fastapi import Depends

from queue_service.settings.service import DEFAULT_TENANT


async def _tenant() -> str:
    """With `auth: none`, every caller is the one tenant."""
    return DEFAULT_TENANT


Tenant = Annotated[str, Depends(_tenant)]
