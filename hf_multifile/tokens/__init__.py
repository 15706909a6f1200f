"""From records to token ids in the token cache."""
