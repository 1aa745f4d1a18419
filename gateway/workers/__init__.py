"""The gateway's workers as one `TokenStream`: discovery, routing and exact failover."""
