"""Write tickets as their own system would. Nothing in a record is meant for the queue."""

import asyncio
import json
import sys
from pathlib import Path

from aiokafka import AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

TICKETS = [
    {"id": 101, "customer": "ada", "subject": "Charged twice", "body": "Please refund one."},
    {"id": 102, "customer": "bo", "subject": "No parcel", "body": "It was due on Monday."},
    {"id": 103, "customer": "cy", "subject": "The app crashes", "body": "Each time I log in."},
]


async def main(servers: str) -> None:
    # The service never creates a source's topic. If it is there already, this changes nothing.
    admin = AIOKafkaAdminClient(bootstrap_servers=servers)
    await admin.start()
    try:
        await admin.create_topics([NewTopic("tickets", num_partitions=2, replication_factor=1)])
    finally:
        await admin.close()

    async with AIOKafkaProducer(bootstrap_servers=servers) as producer:
        for ticket in TICKETS:
            await producer.send_and_wait(
                "tickets",
                json.dumps(ticket).encode(),
                key=str(ticket["customer"]).encode(),
                headers=[("trace", f"trace-{ticket['id']}".encode())],
            )
    print(f"Wrote {len(TICKETS)} tickets.")


def servers_of_dev() -> str:
    try:
        return str(json.loads(Path(".queue-service/dev.json").read_text())["kafka"])
    except FileNotFoundError:
        sys.exit("Start `queue-service dev --config settings.yaml` in this folder first.")


if __name__ == "__main__":
    asyncio.run(main(servers_of_dev()))
