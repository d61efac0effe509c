"""Searches for small circuits."""
