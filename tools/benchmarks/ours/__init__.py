"""Kancil's side of each workload."""
