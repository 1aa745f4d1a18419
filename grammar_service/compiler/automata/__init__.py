"""Deterministic automata over characters, built one state at a time as tokens need them."""
