"""Rules and headers to each tensor's fate."""
