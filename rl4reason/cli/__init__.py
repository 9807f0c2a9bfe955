"""The command line. Each command is one module, which turns flags into library calls."""
