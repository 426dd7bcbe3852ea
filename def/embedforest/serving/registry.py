"""MLflow keeps a model's loading code with it, and that of every version registered by release 0.1.0 imports this."""

MODEL_ARTIFACT = "model"
