"""A round of training: the ranks' barrier, gradients and optimizers."""
