"""Where a recurrent state may be stored. The scheduler and the kernels must agree on it."""

CHUNK = 16
"""A state is stored only at multiples of this. Folding moves it on, over the chunks between."""

MAX_UNFOLDED = 28
"""Tokens past the stored state whose inputs are kept: a chunk, and a draft after it."""
