"""The report of `circuitjax reuse`."""
