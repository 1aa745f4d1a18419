"""Lazy DFAs over characters: a state is built only when a token reaches it."""
