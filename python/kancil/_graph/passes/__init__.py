"""What turns a recorded graph into steps in an arena. `_graph/program.py` gives their order."""
