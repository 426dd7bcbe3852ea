"""Deep random forests as Sift Science built them: docs/random-forests.md."""
