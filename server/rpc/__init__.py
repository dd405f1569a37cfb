"""gRPC and shared memory: each handler turns its messages into calls of the engine."""
