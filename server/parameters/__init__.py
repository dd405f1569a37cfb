"""Resident parameters: tensors that live on the server, with their gradients, optimizer state and checkpoints."""
