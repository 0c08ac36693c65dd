"""Reading and writing Kafka, where requests come in and results go out."""

from queue_service.kafka.producer import AsyncProducer, Producer

__all__ = ["AsyncProducer", "Producer"]
