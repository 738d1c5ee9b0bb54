"""The readers. `registry.py` selects one, and it stages its source in the form that `schema.py` describes."""
