"""Speculative decoding. A draft changes the speed and never the output."""
