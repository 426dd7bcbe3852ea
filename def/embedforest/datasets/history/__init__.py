"""Giving every row of a log its history, in jobs that each hold a small part of the events."""
