"""Submitting and scheduling jobs."""
