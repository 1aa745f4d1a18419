"""The vocabulary as a trie, sets of its tokens, and the compiled loops that walk it."""
