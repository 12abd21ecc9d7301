"""Darknet's `.cfg` and `.weights` files, as Models."""

from kancil.darknet._net import Darknet
from kancil.darknet._weights import load, save

__all__ = ["Darknet", "load", "save"]
