"""The cases of the three benchmarks in experiments/, and what runs and reports them."""
