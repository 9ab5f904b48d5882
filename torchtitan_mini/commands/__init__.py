"""The subcommands: thin, over the same parts as training."""
