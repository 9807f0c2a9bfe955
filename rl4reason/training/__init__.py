"""The harness of a run: its config, data, steps, logs, resuming and forks."""
