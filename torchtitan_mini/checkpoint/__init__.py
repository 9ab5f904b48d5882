"""Saving, checking, keeping and resuming. See docs/checkpoints.md. `reading` needs no process group."""
