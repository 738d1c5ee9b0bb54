"""From a store's shards to batches."""
