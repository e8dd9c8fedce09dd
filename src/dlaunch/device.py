"""This rank's device, whoever made it."""

from dlaunch.collectives.device.control import count, current, empty_cache, generator, set, synchronize

__all__ = ["count", "current", "empty_cache", "generator", "set", "synchronize"]
