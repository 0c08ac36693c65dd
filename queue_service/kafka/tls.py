"""TLS for Kafka's clients, with certificates that can be replaced on disk at any time."""

import ssl
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from queue_service.kafka.errors import KafkaRefusedError
from queue_service.settings import KafkaSettings

_FILES = ("ssl_ca_location", "ssl_certificate_location", "ssl_key_location")


class _ReloadingContext(ssl.SSLContext):
    """A client keeps one context for life, so this one passes each connection to the newest."""

    settings: KafkaSettings
    latest: ssl.SSLContext

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        # Halfway through a rotation, the certificate and the key don't match.
        with suppress(KafkaRefusedError):
            self.latest = _current(self.settings)
        return self.latest.wrap_bio(*arguments, **options)


def tls_context(settings: KafkaSettings) -> ssl.SSLContext:
    context = _ReloadingContext(ssl.PROTOCOL_TLS_CLIENT)
    context.settings, context.latest = settings, _current(settings)
    return context


def _current(settings: KafkaSettings) -> ssl.SSLContext:
    return _load(settings, tuple(_content(settings, name) for name in _FILES))


def _content(settings: KafkaSettings, name: str) -> bytes:
    try:
        return Path(path).read_bytes() if (path := getattr(settings, name)) else b""
    except OSError as error:
        raise KafkaRefusedError(f"Can't read kafka.{name}, {path}: {error.strerror}") from None


@lru_cache(maxsize=4)  # The system's authorities take tens of milliseconds to load.
def _load(settings: KafkaSettings, _contents: tuple[bytes, ...]) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=settings.ssl_ca_location)
    except OSError:
        raise KafkaRefusedError("kafka.ssl_ca_location holds no certificate in PEM form") from None
    # From 3.13, Python alone would refuse many authorities made with keytool or openssl.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if certificate := settings.ssl_certificate_location:
        # With no password at all, OpenSSL would ask for one on the terminal.
        password = settings.ssl_key_password.get_secret_value() if settings.ssl_key_password else ""
        try:
            context.load_cert_chain(certificate, settings.ssl_key_location, password)
        except OSError:
            raise KafkaRefusedError(
                "kafka.ssl_certificate_location and ssl_key_location are not a certificate and its "
                "key in PEM form, or ssl_key_password is wrong"
            ) from None
    return context
