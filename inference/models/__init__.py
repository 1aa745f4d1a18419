"""One decoder for every supported architecture, and the loading of its weights."""
