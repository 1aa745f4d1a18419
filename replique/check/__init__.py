"""Experiments that show whether an OpenAI-compatible server's answers depend on its load."""
