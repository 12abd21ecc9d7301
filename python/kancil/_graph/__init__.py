"""Recorded steps: record a graph, rewrite it, give it kernels and memory, then replay it."""
