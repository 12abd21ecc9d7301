"""Recorded steps, checked against eager ones."""
