import openai
import pytest

from benchmarks.pgbouncer import Pooler
from queue_service.engines.simulated.model import expected_text
from tests.support import batching
from tests.support.service import eventually, simulated


@pytest.fixture
def pooler(postgres_url):
    with Pooler(postgres_url, default_pool_size=4) as running:
        yield running


def answer_to(prompt):
    return expected_text({"messages": [{"role": "user", "content": prompt}]})


def test_requests_streams_and_a_batch_outlive_a_restart(pooler, ledger_url, new_service):
    postgres = {"url": pooler.before(ledger_url), "direct_url": ledger_url}
    service = new_service(postgres=postgres, models=[simulated(token_seconds=0.002, slots=16)])
    assert "".join(service.client.submit("Hi").stream(30)) == answer_to("Hi")

    lines = [batching.line(n, model="chat") for n in range(40)]
    with openai.OpenAI(base_url=f"{service.url}/v1", api_key="none") as client:
        batch = batching.start(client, lines)
        handles = {f"Row {n}": service.client.submit(f"Row {n}") for n in range(20)}
        eventually(lambda: service.sql("SELECT FROM ledger.queue WHERE replica IS NOT NULL"))
        pooler.kill()
        handles["Meanwhile"] = service.client.submit("Meanwhile")
        pooler.start()

        assert all(each.result(60).text == answer_to(p) for p, each in handles.items())
        output = batching.read(client, batching.ended(client, batch).output_file_id)
    assert batching.answers(output) == batching.expected(lines)


def test_without_a_direct_url_the_service_polls(pooler, ledger_url, new_service):
    service = new_service(postgres={"url": pooler.before(ledger_url)})
    assert service.client.submit("Hi").result(30).text == answer_to("Hi")
