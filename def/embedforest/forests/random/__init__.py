"""Deep random forests as Sift Science built them. See docs/how-to/other-models.md."""
