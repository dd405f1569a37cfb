"""Shards that a torchrun job starts on its own hosts."""
