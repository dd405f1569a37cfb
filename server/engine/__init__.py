"""A call from its header to its results, whichever way it came. Nothing here imports gRPC."""
