"""Real NATS servers for tests. `with NatsServer(tmp_path) as server:` gives one of your own."""

import base64
import json
import os

import nkeys

from roomlog.bus.devtools.local_nats import NatsCluster, NatsServer

__all__ = ["Key", "NatsCluster", "NatsServer", "UnsyncedNatsServer"]


class UnsyncedNatsServer(NatsServer):
    """With nats-server's own default, under which a burst does not wait for the disk."""

    syncs_every_write = False


class Key:
    def __init__(self, prefix):
        self.seed = nkeys.encode_seed(os.urandom(32), prefix).decode()
        self.pair = nkeys.from_seed(bytearray(self.seed.encode()))
        self.public = self.pair.public_key.decode()

    def vouch_for(self, other, kind, audience="", **claims):
        def encoded(data):
            return base64.urlsafe_b64encode(data).rstrip(b"=")

        nats = {"type": kind, "version": 2, **claims}
        parts = [
            {"typ": "JWT", "alg": "ed25519-nkey"},
            {"iss": self.public, "sub": other.public, "aud": audience, "iat": 1, "nats": nats},
        ]
        signed = b".".join(encoded(json.dumps(part).encode()) for part in parts)
        return (signed + b"." + encoded(self.pair.sign(signed))).decode()
