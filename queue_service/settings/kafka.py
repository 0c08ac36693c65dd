"""How to reach Kafka, and the names of the topics."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, SecretStr, field_validator, model_validator

from queue_service.base.validation import Document
from queue_service.base.yaml_files import parse_yaml

_IPV6 = r"\[([0-9A-Fa-f]*:){2}[\w:.%]*\]"
_SERVER = re.compile(rf"({_IPV6}|[\w.-]+)(:(?P<port>[0-9]{{1,5}}))?")
_SASL = ("sasl_mechanism", "sasl_username", "sasl_password")
_TLS = ("ssl_ca_location", "ssl_certificate_location", "ssl_key_location", "ssl_key_password")

PLAIN_TEXT = {"security_protocol": "PLAINTEXT", **dict.fromkeys(_SASL + _TLS)}
"""Laid over any settings, these suit a broker with no security."""


def _upper(value: Any) -> Any:
    return value.upper() if isinstance(value, str) else value


def _without_newline(value: Any) -> Any:
    """A secret that was read from a file often ends in one."""
    return value.rstrip("\r\n") if isinstance(value, str) else value


Protocol = Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"]
Mechanism = Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"]
Text = Annotated[str, BeforeValidator(_without_newline)]
Password = Annotated[SecretStr, BeforeValidator(_without_newline)]


class KafkaSettings(Document):
    bootstrap_servers: str = Field("127.0.0.1:9092", min_length=1)
    topic_prefix: str = Field("qs", pattern=r"^[A-Za-z0-9._-]{1,200}$")
    create_topics: bool = True
    partitions: int = Field(4, ge=1, le=1024)
    replication_factor: int | None = Field(None, ge=1)
    # librdkafka's names, with underscores for its dots.
    security_protocol: Annotated[Protocol, BeforeValidator(_upper)] = "PLAINTEXT"
    sasl_mechanism: Annotated[Mechanism, BeforeValidator(_upper)] | None = None
    sasl_username: Text | None = None
    sasl_password: Password | None = None
    ssl_ca_location: str | None = None
    ssl_certificate_location: str | None = None
    ssl_key_location: str | None = None
    ssl_key_password: Password | None = None

    @field_validator("bootstrap_servers", mode="before")
    @classmethod
    def _join(cls, value: Any) -> Any:
        """A list may come as text, from a variable."""
        if isinstance(value, str) and re.match(rf"\s*(?!{_IPV6})\[", value):
            value = parse_yaml(value.encode(), "the list")
        return ",".join(map(str, value)) if isinstance(value, list | tuple) else value

    @field_validator("bootstrap_servers")
    @classmethod
    def _check_servers(cls, servers: str) -> str:
        servers = servers.rstrip(", \r\n")
        for server in servers.split(","):
            if "://" in server:
                raise ValueError("must be HOST:PORT with no scheme, which security_protocol gives")
            if not (found := _SERVER.fullmatch(server.strip())) or int(found["port"] or 0) > 65535:
                raise ValueError("must be HOST:PORT, or several with commas between")
        return servers

    @model_validator(mode="after")
    def _check_security(self) -> Self:
        """A setting that would be ignored is refused, since its writer believes it to be in use."""
        protocol = self.security_protocol
        for name in _SASL:
            if self.uses_sasl and not getattr(self, name):
                raise ValueError(f"security_protocol {protocol} needs {name}")
            if getattr(self, name) and not self.uses_sasl:
                raise ValueError(f"{name} needs security_protocol SASL_SSL or SASL_PLAINTEXT")
        for name in _TLS:
            if getattr(self, name) and not self.uses_tls:
                raise ValueError(f"{name} needs security_protocol SSL or SASL_SSL")
        if (self.ssl_key_location or self.ssl_key_password) and not self.ssl_certificate_location:
            raise ValueError("a client's key needs ssl_certificate_location")
        return self

    @property
    def uses_tls(self) -> bool:
        return self.security_protocol.endswith("SSL")

    @property
    def uses_sasl(self) -> bool:
        return self.security_protocol.startswith("SASL")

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
    def intake_group(self) -> str:
        return f"{self.topic_prefix}.intake"

    @property
    def intake_topics(self) -> list[str]:
        return [*self.api_topics, self.requests_topic]

    @property
    def topics(self) -> list[str]:
        return [*self.intake_topics, self.results_topic, self.dead_letters_topic]
