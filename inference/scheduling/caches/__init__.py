"""Who holds which part of the cache's memory, and what other sequences may reuse of it."""
