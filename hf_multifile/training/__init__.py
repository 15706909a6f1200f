"""From rows to batches and optimizer steps."""
