"""The subcommands of `tools/bench`."""
