"""Optimizers, their groups, and the schedule."""
