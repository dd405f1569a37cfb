"""Resident parameters as PyTorch parameters: the tensors, their gradients, optimizers and state dicts."""
