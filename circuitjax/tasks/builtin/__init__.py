"""The built-in tasks. Each module has a function `problems` that generates its pairs."""
