"""ACDC, EAP and learned masks beside the greedy search, on the memory-circuit graph."""
