"""Data orders: which rows form which batch of which step, and what a resume must find unchanged."""
