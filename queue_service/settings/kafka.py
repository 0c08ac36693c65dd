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
"""Overrides that turn off TLS and SASL, for a broker with no security."""


def _upper(value: Any) -> Any:
    return value.upper() if isinstance(value, str) else value


def _without_newline(value: Any) -> Any:
    """A secret that was read from a file often ends in a newline."""
    return value.rstrip("\r\n") if isinstance(value, str) else value


Protocol = Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"]
Mechanism = Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"]
Text = Annotated[str, BeforeValidator(_without_newline)]
Password = Annotated[SecretStr, BeforeValidator(_without_newline)]


class KafkaSettings(Document):
    """The Kafka cluster. Security settings have librdkafka's names, with `_` in place of `.`."""

    bootstrap_servers: str = Field("127.0.0.1:9092", min_length=1)
    """Brokers as `HOST:PORT`, in a list or separated by commas."""
    topic_prefix: str = Field("qs", pattern=r"^[A-Za-z0-9._-]{1,200}$")
    """The first part of the name of each of the service's topics."""
    create_topics: bool = True
    """Whether `migrate` and intake create missing topics."""
    partitions: int = Field(4, ge=1, le=1024)
    """The partitions of each topic that the service creates. This does not limit replicas."""
    replication_factor: int | None = Field(None, ge=1)
    """The copies of each topic that the service creates. `min.insync.replicas` is one less, and at
    least 1. If unset, the number of brokers, up to 3."""
    security_protocol: Annotated[Protocol, BeforeValidator(_upper)] = "PLAINTEXT"
    """How to connect. Security settings that the protocol would ignore are rejected."""
    sasl_mechanism: Annotated[Mechanism, BeforeValidator(_upper)] | None = None
    """The SASL mechanism."""
    sasl_username: Text | None = None
    """The SASL user."""
    sasl_password: Password | None = None
    """The SASL password."""
    ssl_ca_location: str | None = None
    """A PEM file of trusted authorities. If unset, the system's. The broker's certificate and host
    name are always checked."""
    ssl_certificate_location: str | None = None
    """A PEM file with the client's certificate. It may also contain the key."""
    ssl_key_location: str | None = None
    """A file with the client's private key."""
    ssl_key_password: Password | None = None
    """The password of that key."""

    @field_validator("bootstrap_servers", mode="before")
    @classmethod
    def _join(cls, value: Any) -> Any:
        """Accept a list, including one that an environment variable spells as text."""
        if isinstance(value, str) and re.match(rf"\s*(?!{_IPV6})\[", value):
            value = parse_yaml(value.encode(), "the list")
        return ",".join(map(str, value)) if isinstance(value, list | tuple) else value

    @field_validator("bootstrap_servers")
    @classmethod
    def _check_servers(cls, servers: str) -> str:
        servers = servers.rstrip(", \r\n")
        for server in servers.split(","):
            if "://" in server:
                raise ValueError("must be HOST:PORT with no scheme: set security_protocol instead")
            if not (found := _SERVER.fullmatch(server.strip())) or int(found["port"] or 0) > 65535:
                raise ValueError("must be HOST:PORT, or several with commas between")
        return servers

    @model_validator(mode="after")
    def _check_security(self) -> Self:
        """Reject settings that would be ignored, because the user believes that they apply."""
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
        """The topics that only the API writes. Their records name their own tenant."""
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
