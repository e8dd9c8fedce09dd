"""`--metrics`: one node's figures for Prometheus. A job without the option loads nothing of this package."""
