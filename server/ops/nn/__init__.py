"""Layer ops: activations, convolutions, padding and blocks."""
