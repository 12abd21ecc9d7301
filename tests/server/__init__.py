"""Ranks, threads, forks and long runs."""
