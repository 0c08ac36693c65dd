"""The names of models in filters and pauses, as far as they exist for the caller."""

from typing import TypeVar

from queue_service.ledger.auth.keys import Caller
from queue_service.protocol.selector import Selector
from queue_service.settings import Settings
from queue_service.settings.models import Target

SelectorT = TypeVar("SelectorT", bound=Selector)


def known_targets(caller: Caller, settings: Settings) -> dict[str, Target]:
    """An admin knows every model, since it acts on the work of every tenant."""
    return settings.targets if caller.admin else settings.targets_for(caller.tenant)


def listed_name(asked: str, caller: Caller, settings: Settings) -> str:
    """The name under which the requests for a model are listed, which differs for an alias."""
    target = known_targets(caller, settings).get(asked)
    return target.name if target else asked


def with_listed_model(selector: SelectorT, caller: Caller, settings: Settings) -> SelectorT:
    model = selector.model and listed_name(selector.model, caller, settings)
    return selector.model_copy(update={"model": model})
