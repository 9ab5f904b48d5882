"""Hugging Face's and torchtitan's formats. See docs/huggingface.md and docs/from-torchtitan.md."""
