"""Ops on a classifier head, whose logits are never held at once."""
