"""What each key, such as a card or a terminal, did before a row: `features.history`."""
