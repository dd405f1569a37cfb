from support.gates import gated, gated_client, gated_servers  # noqa: F401
