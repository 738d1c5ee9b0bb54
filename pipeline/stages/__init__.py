"""The `preprocess` job and its stages."""
