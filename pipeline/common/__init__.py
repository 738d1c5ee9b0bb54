"""Errors, options, storage, locks, executors and Ray."""
