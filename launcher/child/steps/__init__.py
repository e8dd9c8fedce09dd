"""Counting a rank's steps."""
