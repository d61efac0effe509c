"""Whole studies: methods in, pandas frames out."""
