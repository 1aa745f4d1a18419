"""The worker: one model replica that turns token ids into token ids."""
