"""The transport to a server or its replicas, over gRPC and shared memory."""
