"""The stack machine: what may come next, as frames that each match a stretch of text."""
