"""Job submission, scheduled retraining, promotion and the dashboard."""
