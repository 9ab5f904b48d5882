"""The schema, and how files and flags fill it. Imports no torch, so that mistakes come back at once."""
