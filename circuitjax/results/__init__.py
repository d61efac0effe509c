"""Scores, circuits and prompt graphs, with their files and plots. None of this runs a model."""
