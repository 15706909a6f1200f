"""Opens the history of a run, and answers questions about its data. It needs no torch."""
