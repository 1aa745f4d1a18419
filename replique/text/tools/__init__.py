"""Tool calls: how each model family writes them, the grammar that enforces it, and the parser."""
