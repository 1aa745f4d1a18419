"""The token trie, token sets, and the numba loops that walk the trie."""
