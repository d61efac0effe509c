"""The cases of experiments/benchmark.py, and what runs and reports them."""
