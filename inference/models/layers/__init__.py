"""The layers that families are built from. Each states its weights, its cache and its pass."""
