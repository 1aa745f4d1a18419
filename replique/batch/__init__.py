"""Answering a file of requests, in a way that can be stopped at any moment and resumed."""
