"""Llama in plain PyTorch. Nothing here knows of ranks."""
