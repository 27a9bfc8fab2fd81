"""The chunked head and its cross-entropy in torch."""
