"""The subcommands of `slimskip`, one module each."""
