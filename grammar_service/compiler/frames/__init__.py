"""The stack machine: rules, the frames that are places in them, and what a token does to those."""
