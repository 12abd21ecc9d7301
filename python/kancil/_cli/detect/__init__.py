"""Detection, as a task of the command line."""
