"""Derived columns: those that fitted tables make from vectors, sequences and pretrained words."""
