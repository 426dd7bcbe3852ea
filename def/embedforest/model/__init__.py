"""The served model and its format."""
