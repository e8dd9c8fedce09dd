"""Splitting a rank's steps into work and waiting."""
