"""A checkpoint's files, from a folder or the hub, to weights and a tokenizer."""
