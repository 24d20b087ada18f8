"""Small helpers that every layer may use: batches, files, users' text and optional imports."""
