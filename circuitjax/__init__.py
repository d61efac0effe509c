"""Circuit discovery for language models, in JAX."""
