"""A report's tables, plots and HTML page."""
