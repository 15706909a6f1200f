"""From the token cache to rows. Nothing here tokenizes a second time."""
