"""How to reach Kafka, and the names of the topics."""

from typing import Any

from pydantic import Field, field_validator

from queue_service.validation import Document


class KafkaSettings(Document):
    bootstrap_servers: str = Field("127.0.0.1:9092", min_length=1)
    topic_prefix: str = Field("qs", pattern=r"^[A-Za-z0-9._-]{1,200}$")
    create_topics: bool = True
    partitions: int = Field(4, ge=1, le=1024)
    replication_factor: int | None = Field(None, ge=1)

    @field_validator("bootstrap_servers", mode="before")
    @classmethod
    def _join(cls, value: Any) -> Any:
        return ",".join(map(str, value)) if isinstance(value, list | tuple) else value

    @property
    def servers(self) -> list[str]:
        return [server.strip() for server in self.bootstrap_servers.split(",")]

    @property
    def requests_topic(self) -> str:
        return f"{self.topic_prefix}.requests"

    @property
    def accepted_topic(self) -> str:
        return f"{self.topic_prefix}.accepted"

    @property
    def overflow_topic(self) -> str:
        return f"{self.topic_prefix}.overflow"

    @property
    def api_topics(self) -> list[str]:
        """Those that the API alone writes, whose records name their tenant."""
        return [self.accepted_topic, self.overflow_topic]

    @property
    def results_topic(self) -> str:
        return f"{self.topic_prefix}.results"

    @property
    def dead_letters_topic(self) -> str:
        return f"{self.topic_prefix}.dead-letters"

    @property
    def intake_topics(self) -> list[str]:
        return [*self.api_topics, self.requests_topic]

    @property
    def topics(self) -> list[str]:
        return [*self.intake_topics, self.results_topic, self.dead_letters_topic]
