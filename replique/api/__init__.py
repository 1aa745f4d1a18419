"""The request and reply shapes of each protocol, for the gateway, batch and verify. No server."""
