"""Whole-graph and layer-wise inference."""
