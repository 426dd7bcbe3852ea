"""The rows between stages: how they are split, shuffled, stored and read."""
