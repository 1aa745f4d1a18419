"""Each route's request schema and the wording of its replies. Nothing here knows HTTP."""
