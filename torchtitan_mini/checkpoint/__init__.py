"""Saving, checking, keeping and resuming. See docs/reference/checkpoints.md. `reading` needs no process group."""
