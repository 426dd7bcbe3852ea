"""Kept for models that release 0.1.0 registered: MLflow stores their loading code, which imports this module."""

MODEL_ARTIFACT = "model"
