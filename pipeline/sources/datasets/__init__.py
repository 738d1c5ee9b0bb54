"""Readers of public data sets' formats."""
