"""Changes of a parameter in place, which keep its incarnation, round and gradient."""
