"""Futures, timers, and staying safe from signals and forks."""
