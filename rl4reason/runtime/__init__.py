"""What any part may need: errors, settings, files, hosts, signals and threads."""
