"""Findings, and each command's `report.html`."""
