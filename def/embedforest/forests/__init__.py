"""One module for each forest engine, and the boosting loop that they share."""
