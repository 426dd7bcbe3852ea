"""Blending, calibrating and choosing the served model."""
