"""For each task: its loss, its link and its metrics."""
