"""The version, which pyproject.toml reads from here so that a bare checkout knows it too."""

VERSION = "0.1.0"
