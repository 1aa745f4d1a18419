"""What a process needs of its host and network: RPC, discovery, logs, caches and the hub."""
