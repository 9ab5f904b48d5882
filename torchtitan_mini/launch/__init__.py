"""This package starts a run's processes, watches them, and restarts them.

On each node, node.py checks the config, and launcher.py starts the ranks under torchrun. Each rank is a process of
worker.py, which calls rank.py to set up and train. process.py has `mini.train`, which does all this from Python.
"""
