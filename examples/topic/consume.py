"""Print the answers as they come: all of them, or as many as the first argument says."""

import asyncio
import json
import sys
from contextlib import suppress

from aiokafka import AIOKafkaConsumer
from produce import servers_of_dev


async def main(servers: str, count: int | None) -> None:
    seen: set[str] = set()
    async with AIOKafkaConsumer(
        "tickets.classified", bootstrap_servers=servers, auto_offset_reset="earliest"
    ) as consumer:
        async for record in consumer:
            status = json.loads(record.value)
            if status["id"] in seen:  # An answer can arrive twice.
                continue
            seen.add(status["id"])
            answer = status["error"]["message"] if status["error"] else status["text"]
            customer, trace = record.key.decode(), dict(record.headers)["trace"].decode()
            print(status["custom_id"], customer, trace, status["status"], repr(answer), flush=True)
            if len(seen) == count:
                return


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        asyncio.run(main(servers_of_dev(), int(sys.argv[1]) if sys.argv[1:] else None))
