"""Settings by the names that users know, shared by the command line and `Engine`."""
