"""Fits the featuriser's learned tables on the training rows: the linear score, and those of the derived columns."""
