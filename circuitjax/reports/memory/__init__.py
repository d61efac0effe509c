"""The reports on memory circuits: those of `circuitjax prune` and `circuitjax skills`."""
