"""One module a forest trainer, and the boosting loop that they share."""
