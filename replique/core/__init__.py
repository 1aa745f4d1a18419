"""The types that every service shares."""
