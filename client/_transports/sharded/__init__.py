"""A transport that is made of one for each shard. It splits calls by row, and joins their answers."""
