"""Imports that the fork server makes for the ranks, and learning which those are."""
