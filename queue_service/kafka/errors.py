"""Why Kafka can't be used, in words that name the cause and the setting."""

import os
import ssl

from aiokafka import errors

_WRONG_HOST = (62, 64)  # OpenSSL's codes for a name and for an address that don't match.
_EXPIRED = (9, 10)


class KafkaUnavailableError(Exception):
    """Kafka did not answer in time. A write may or may not have happened."""


class KafkaRefusedError(KafkaUnavailableError):
    """A password, a certificate or an ACL is at fault, so a quick second try would not help."""

    reason = "Kafka refuses the service's password or certificate, or its ACLs deny a topic"
    """The cause without any host or user, so that every caller may be told."""


def of_call(error: Exception) -> KafkaUnavailableError:
    if isinstance(error, errors.TopicAuthorizationFailedError):
        topic = f"the topic {error.args[0]}" if error.args else "a topic"
        return KafkaRefusedError(f"Kafka's ACLs deny this user {topic} ({error.message})")
    if isinstance(error, errors.ClusterAuthorizationFailedError):
        return KafkaRefusedError(f"Kafka's ACLs deny this user the call ({error.message})")
    return KafkaUnavailableError(f"Kafka is unavailable: {error}")


def of_dial(error: Exception, address: str, protocol: str) -> KafkaUnavailableError:
    """For a connection that failed before it could take a call."""
    cause = error.__cause__ or error
    if refusal := _refusal(cause) or _refusal(error):
        return KafkaRefusedError(f"Kafka at {address} {refusal}")
    if isinstance(error, TimeoutError):
        return KafkaUnavailableError(f"Kafka at {address} did not answer")
    if isinstance(cause, ConnectionResetError | BrokenPipeError | EOFError | ssl.SSLError):
        in_handshake = not isinstance(error, errors.KafkaError)
        port = "wants a client certificate" if protocol.endswith("SSL") else "expects TLS"
        return hung_up(address, "has no TLS" if in_handshake else port, protocol)
    # asyncio words every failure to connect alike.
    code = getattr(error, "errno", None) or 0
    reason = os.strerror(code) if code > 0 else error
    return KafkaUnavailableError(f"Kafka is unavailable at {address}: {reason}")


def hung_up(address: str, port: str, protocol: str) -> KafkaUnavailableError:
    """A broker gives no reason for this, and one that is stopping does the same."""
    return KafkaUnavailableError(
        f"Kafka at {address} hung up, as a port does that {port} "
        f"(kafka.security_protocol is {protocol})"
    )


def _refusal(error: BaseException) -> str | None:
    match error:
        case ssl.SSLCertVerificationError():
            return _distrust(error)
        case ssl.SSLError() if "ALERT" in (error.reason or ""):
            return (
                f"broke off TLS ({error.reason}): it wants a client certificate that it trusts, "
                "in kafka.ssl_certificate_location"
            )
        case errors.SaslAuthenticationFailed():
            return "refused the user name or the password (kafka.sasl_username, sasl_password)"
        case errors.UnsupportedSaslMechanismError():
            return "does not offer this kafka.sasl_mechanism"
        case errors.IllegalSaslStateError():
            return "has no SASL on this port, though kafka.security_protocol asks for it"
    return None


def _distrust(error: ssl.SSLCertVerificationError) -> str:
    reason = error.verify_message.rstrip(".")
    if error.verify_code in _WRONG_HOST:
        return (
            f"has a certificate for another host name ({reason}): kafka.bootstrap_servers and the "
            "broker's advertised.listeners must use a name that it lists"
        )
    if error.verify_code in _EXPIRED:
        return f"has a certificate that is out of date ({reason})"
    return (
        f"has a certificate that is not trusted ({reason}): kafka.ssl_ca_location must hold the "
        "authority that signed it"
    )
