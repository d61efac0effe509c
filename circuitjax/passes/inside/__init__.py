"""The pass behind `forward` and `generate`, with a user's reads and edits."""
