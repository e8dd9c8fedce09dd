"""Keeps `dlaunch.State`'s commits: in the agent's memory, on another node, and on disk.

A commit is a set of parts, each a file in the safetensors format. Every rank writes two: its own values,
and its share of the replicated ones. The agent moves their bytes, and never looks inside.
"""
