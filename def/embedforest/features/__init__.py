"""Raw rows to the stacking vector: the one feature path that training and serving share."""
