"""One transformer for every supported family, and its loader."""
