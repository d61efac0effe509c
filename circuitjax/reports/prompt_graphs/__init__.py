"""The report of `circuitjax explain`."""
