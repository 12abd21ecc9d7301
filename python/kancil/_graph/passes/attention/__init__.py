"""Recognizes attention that is written out, so that its scores are never all stored."""

from kancil._graph.passes.attention.fuse import fuse_attention

__all__ = ["fuse_attention"]
