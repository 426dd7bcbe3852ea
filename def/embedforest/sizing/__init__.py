"""Estimates of memory and storage."""
