"""Deep Crossing and its training loop: the only code that uses torch."""
