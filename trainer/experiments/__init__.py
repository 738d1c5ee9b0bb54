"""Studies of many small runs: `reproduce` fills the slides' tables, and `tune` searches for settings."""
