"""How much one message may hold, so that reading it holds up no other worker for long."""

MAX_MESSAGE_BYTES = 12 << 20
"""From a worker. The limits below keep every message under it."""
MAX_CALLS = 8192
"""The most calls, the most opens and the most closed sessions."""
MAX_TOKENS = 1 << 20
"""The tokens and drafts of all the calls together."""
MAX_SPEC_BYTES = 8 << 20
MAX_REQUEST_ID_LENGTH = 256
MAX_ERROR_LENGTH = 4096
"""For the field and for the reason of a failure, which may quote the constraint."""
