"""The code behind `tools/bench`.

`suites` has a module for each subcommand. It runs in the parent process, which only directs
workers (`race`) and prints (`report`). `ours` and `peers` hold what the workers run, so a worker
loads one runtime and no other. `networks`, `layers` and `convolutions` describe the workloads to
both. `commits` builds the other side of `--against`, which runs today's `ours`.
"""
