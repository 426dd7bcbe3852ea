"""Forests whose splits are sigmoids (partial fuzzification), and the kernels that score and differentiate them."""

from embedforest.trees.fuzzy.forest import FuzzyForest, forest_from_arrays

__all__ = ["FuzzyForest", "forest_from_arrays"]
