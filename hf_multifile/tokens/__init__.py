"""From texts to token ids, exactly as the tokenizer gives them."""
