"""Runs tasks on a back end's threads, in batches and slices. It knows no op."""
