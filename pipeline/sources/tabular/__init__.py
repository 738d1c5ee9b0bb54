"""Readers of users' edge and node tables."""
