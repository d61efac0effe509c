"""Prompt pairs: generators, file readers, tokenizing, batching and metrics."""
