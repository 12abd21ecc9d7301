"""The ops, a file per family: attributes, shape rule and gradient rule side by side."""

from kancil._ops import rows as rows
