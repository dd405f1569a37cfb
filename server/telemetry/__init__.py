"""Metrics, logs, and what callers are told of a failure."""
