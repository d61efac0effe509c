"""The report of `circuitjax attribute`."""
