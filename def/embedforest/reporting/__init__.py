"""Progress, tables and MLflow."""
