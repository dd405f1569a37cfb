"""Lookups in a table, and one_hot."""
