"""OpenAI's client on a service, and the steps that the tests of synchronous calls share."""

import contextlib
import json
import socket

import openai

from tests.support.service import eventually


def sdk(service, key=None, kind=openai.OpenAI, **changes):
    options = {"_strict_response_validation": True, "max_retries": 0, "timeout": 30} | changes
    return kind(base_url=f"{service.url}/v1", api_key=key or service.key or "none", **options)


def asking(prompt, model="chat", **fields):
    return {"model": model, "messages": [{"role": "user", "content": prompt}], **fields}


def text_of(chunks):
    return "".join(c.choices[0].delta.content or "" for c in chunks if c.choices)


def status_of(service, custom_id, *states):
    """The status of the request with this label, once it is in one of the states."""

    def find():
        return next(service.client.list(custom_id=custom_id, status=list(states)), None)

    return eventually(find)


@contextlib.contextmanager
def hanging_up(service, body):
    """A chat call that disconnects, unread, at the end of the block."""
    data = json.dumps(body).encode()
    head = (
        f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {service.key}\r\n"
        f"Content-Length: {len(data)}\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", service.port)) as connection:
        connection.sendall(head.encode() + data)
        yield
