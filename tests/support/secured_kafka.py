"""A real broker with a port for each kind of security, and with ACLs."""

import asyncio
from contextlib import contextmanager

import trustme
from confluent_kafka import admin
from cryptography.hazmat.primitives import serialization

from queue_service.settings import KafkaSettings
from queue_service.tools.local import ports, supervisor
from queue_service.tools.local.children import children_of
from queue_service.tools.local.folder import DataFolder
from queue_service.tools.local.kafka import Kafka
from queue_service.tools.local.ports import HOST
from tests.support import outside_client
from tests.support.service import eventually

PASSWORD = "correct horse, battery"
USERS = ("service", "stranger", "onlooker")
_LOGIN = "org.apache.kafka.common.security"
# The last tells its clients a name that the certificate does not have.
_LISTENERS = {p: p for p in ("SSL", "SASL_SSL", "SASL_PLAINTEXT")} | {"MISNAMED": "SASL_SSL"}


def write_identity(authority, path, name, password=None):
    """A certificate and its key in one file."""
    issued = authority.issue_cert(name, common_name=name)
    key = serialization.load_pem_private_key(issued.private_key_pem.bytes(), None)
    lock = serialization.BestAvailableEncryption(password) if password else None
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    chain = b"".join(each.bytes() for each in issued.cert_chain_pems)
    path.write_bytes(key.private_bytes(*form, lock or serialization.NoEncryption()) + chain)
    return str(path)


class SecuredKafka(Kafka):
    """Its plain port, `servers`, is the administrator's."""

    def __init__(self, children):
        super().__init__(children)
        self.ports = {name: ports.free_port() for name in _LISTENERS}
        self.authority = trustme.CA()
        self.ca_file = str(self._home / "ca.pem")
        self.authority.cert_pem.write_to_path(self.ca_file)

    def settings(self, protocol="SASL_SSL", mechanism="SCRAM-SHA-512", user="service", **changes):
        found = {
            "bootstrap_servers": f"{HOST}:{self.ports[protocol]}",
            "security_protocol": protocol,
        }
        if protocol.endswith("SSL"):
            found["ssl_ca_location"] = self.ca_file
        if protocol.startswith("SASL"):
            found |= {"sasl_mechanism": mechanism, "sasl_username": user, "sasl_password": PASSWORD}
        return found | changes

    def allow(self, user, kind, name, *operations, pattern="LITERAL"):
        client = outside_client.admin(KafkaSettings(bootstrap_servers=self.servers))
        rules = [
            (kind, name, pattern, f"User:{user}", "*", operation, "ALLOW")
            for operation in operations
        ]
        for done in client.create_acls([admin.AclBinding(*rule) for rule in rules]).values():
            done.result(30)
        # The broker learns of a rule, and of the users before it, a moment after it is stored.
        last = admin.AclBindingFilter(*rules[-1])
        eventually(lambda: client.describe_acls(last).result(30))

    def add_users(self):
        client = outside_client.admin(KafkaSettings(bootstrap_servers=self.servers))
        for mechanism in (admin.ScramMechanism.SCRAM_SHA_256, admin.ScramMechanism.SCRAM_SHA_512):
            info = admin.ScramCredentialInfo(mechanism, 4096)
            users = [admin.UserScramCredentialUpsertion(u, info, PASSWORD.encode()) for u in USERS]
            for done in client.alter_user_scram_credentials(users).values():
                done.result(30)

    def _write_properties(self, storage):
        name = super()._write_properties(storage)
        own = f"PLAINTEXT://{self.servers}" + "".join(
            f",{listener}://{HOST}:{port}" for listener, port in self.ports.items()
        )
        protocols = _LISTENERS | {"PLAINTEXT": "PLAINTEXT", "CONTROLLER": "PLAINTEXT"}
        passwords = " ".join(f'user_{user}="{PASSWORD}"' for user in USERS)
        settings = {
            "listeners": f"{own},CONTROLLER://{HOST}:{self._controller_port}",
            "advertised.listeners": own.replace(f"MISNAMED://{HOST}", "MISNAMED://localhost"),
            "listener.security.protocol.map": ",".join(map(":".join, protocols.items())),
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS",
            "num.network.threads": 1,
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": write_identity(self.authority, self._home / "own.pem", HOST),
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": self.ca_file,
            "ssl.principal.mapping.rules": "RULE:^.*CN=([a-z]+).*$/$1/,DEFAULT",
            "listener.name.ssl.ssl.client.auth": "required",
            "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
            "listener.name.sasl_plaintext.sasl.enabled.mechanisms": "SCRAM-SHA-512",
        }
        for listener in ("sasl_ssl", "sasl_plaintext", "misnamed"):
            for mechanism, login in {
                "plain": f"plain.PlainLoginModule required {passwords};",
                "scram-sha-256": "scram.ScramLoginModule required;",
                "scram-sha-512": "scram.ScramLoginModule required;",
            }.items():
                key = f"listener.name.{listener}.{mechanism}.sasl.jaas.config"
                settings[key] = f"{_LOGIN}.{login}"
        with (self._home / name).open("a") as properties:
            properties.writelines(f"{key}={value}\n" for key, value in settings.items())
        return name


@contextmanager
def secured_kafka(folder):
    with children_of(DataFolder(folder)) as children:
        broker = SecuredKafka(children)
        broker.stop_seconds = 0
        try:
            with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
                runner.run(broker.start())
            broker.add_users()
            yield broker
        finally:
            supervisor.stop([broker])
