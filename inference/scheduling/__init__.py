"""Who runs in each step and which pages they hold. Plain data only: no tensors, no sockets."""
