"""The op tests. `table.py` lists the ops, and `harness.py` compares one call with float64."""
