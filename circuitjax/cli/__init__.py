"""The command line: flags in, a study and its files out."""
