"""Fitting the factorisation machine: a bias for each ID, and vectors for the pairs of columns that interact."""
