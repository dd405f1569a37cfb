"""The memory limit, which calls and parameters share."""
