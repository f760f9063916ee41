"""Real NATS servers for tests. `with NatsServer(tmp_path) as server:` gives one of your own."""

from roomlog.bus.local_nats import NatsCluster, NatsServer

__all__ = ["NatsCluster", "NatsServer"]
