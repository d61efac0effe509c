"""Run folders: the manifest and atomic results."""
