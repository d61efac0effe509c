"""Scores for nodes, edges and neurons."""
