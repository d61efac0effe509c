"""Skill paths: from samples to graphs to the second paper's findings."""
