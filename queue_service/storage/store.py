"""Write and read the content of files."""

from queue_service.ledger.database import Database
from queue_service.settings import Settings


class Store:
    def __init__(self, settings: Settings, database: Database) -> None:
        self._settings = settings
        self._database = database
