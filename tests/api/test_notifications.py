from queue_service.ledger.auth import keys
from queue_service.ledger.db import notifier
from tests.support.service import eventually


def test_an_api_process_listens_on_one_connection(new_service, monkeypatch):
    calls, listen_each = [], notifier.listen_each

    def recording(database, handlers):
        calls.append(set(handlers))
        return listen_each(database, handlers)

    monkeypatch.setattr(notifier, "listen_each", recording)
    consumers = ("intake", "delivery", "upkeep", "batches", "replicas")
    service = new_service(auth="keys", without=consumers)
    eventually(lambda: service.http.get("/v1/models").is_success)
    assert calls == [{notifier.ENDED, notifier.OUTPUT, keys.CHANGED}]
