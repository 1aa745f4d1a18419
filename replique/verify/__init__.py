"""Confirming that recorded replies are what a model gives for their requests."""
