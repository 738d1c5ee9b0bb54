"""The store format: manifest, shards, reader and writer."""
