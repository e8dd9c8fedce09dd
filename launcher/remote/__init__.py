"""`--hosts` and `--hostfile`: start a node on each host over ssh, and relay between them and the user."""
