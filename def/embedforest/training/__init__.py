"""A whole training: its checks, its stages in order, and what it saves."""
