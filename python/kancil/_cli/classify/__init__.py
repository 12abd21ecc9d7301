"""Whole images: one class, several labels, or numbers."""
