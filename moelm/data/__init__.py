"""From users' text to batches of tokens. No torch here."""
