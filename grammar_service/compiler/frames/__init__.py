"""A pushdown automaton over bytes: its rules, its stack frames, and how tokens move them."""
