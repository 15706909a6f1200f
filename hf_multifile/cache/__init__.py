"""The token cache: tokenizing each part of a file once, storing its ids, and finding them again."""
