"""Carrying out plans on the device."""
