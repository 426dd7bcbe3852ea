"""Reading users' tables, and the synthetic log."""
