"""Compiles JSON Schema in three passes: document.py, normalizer.py and builder.py."""
