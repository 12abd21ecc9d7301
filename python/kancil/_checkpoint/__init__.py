"""Checkpoint files. docs/file-formats.md is the contract that they keep."""
