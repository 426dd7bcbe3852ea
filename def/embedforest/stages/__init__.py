"""One module a stage, and the executor that runs them."""
