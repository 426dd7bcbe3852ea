"""What a model learned, in terms of its input columns: docs/how-to/inspect.md."""
