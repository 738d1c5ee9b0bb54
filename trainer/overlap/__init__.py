"""Record the rows that a run trained on, and find them in any store."""
