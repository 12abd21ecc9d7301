"""SINGA's other names for what Kancil has, and its names for what Kancil lacks.

The public modules export them. The rest of Kancil is written without them.
"""
