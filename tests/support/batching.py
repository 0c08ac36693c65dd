"""Batches as a user of OpenAI's SDK makes and reads them."""

import json

from queue_service.engines.simulated.model import expected_text
from tests.support.service import eventually

CHAT = "/v1/chat/completions"
ENDS = ("completed", "failed", "expired", "cancelled")


def line(custom_id, text=None, url=CHAT, **body):
    if url == CHAT:
        body = {"messages": [{"role": "user", "content": text or f"Row {custom_id}"}]} | body
    return {"custom_id": str(custom_id), "method": "POST", "url": url, "body": body}


def as_file(lines):
    return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in lines).encode()


def upload(client, content):
    content = content if isinstance(content, bytes) else as_file(content)
    return client.files.create(file=("in.jsonl", content), purpose="batch")


def start(client, content, endpoint=CHAT, window="24h", **extra):
    file = upload(client, content)
    return client.batches.create(
        input_file_id=file.id, endpoint=endpoint, completion_window=window, extra_body=extra
    )


def once(client, batch, test):
    return eventually(lambda: test(now := client.batches.retrieve(batch.id)) and now)


def ended(client, batch):
    return once(client, batch, lambda now: now.status in ENDS)


def read(client, file_id):
    if file_id is None:
        return []
    return [json.loads(each) for each in client.files.content(file_id).text.splitlines()]


def counts(batch):
    return batch.request_counts.total, batch.request_counts.completed, batch.request_counts.failed


def answers(outputs):
    return [
        (o["custom_id"], o["response"]["body"]["choices"][0]["message"]["content"]) for o in outputs
    ]


def expected(lines):
    return [(each["custom_id"], expected_text(each["body"])) for each in lines]
