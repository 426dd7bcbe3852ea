"""One module for each stage of a training."""
