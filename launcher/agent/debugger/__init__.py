"""Ranks at a debugger's prompt, and the users who attach to them: see docs/internals/protocols.md."""
