"""Losses of logits and log-probabilities, and log_softmax."""
