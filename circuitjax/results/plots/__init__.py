"""What the `plot` methods of results draw. Reports show the same figures."""
