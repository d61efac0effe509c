"""`evaluate`: which pairs test a circuit, its size, and its faithfulness."""
