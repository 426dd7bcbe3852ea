"""Running, retrying, locking and resuming work, in one process or on Ray."""
