"""What a sample shows about the columns of a log."""
