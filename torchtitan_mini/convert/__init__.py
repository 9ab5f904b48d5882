"""Hugging Face's and torchtitan's formats. See docs/reference/huggingface.md and docs/reference/from-torchtitan.md."""
