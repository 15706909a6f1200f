"""Row formats: what an item holds, how items are collated, and which models can take them."""
