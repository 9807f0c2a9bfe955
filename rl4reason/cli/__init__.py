"""Command-line flags to library calls, one file a command."""
