"""The vendors' collective libraries. Each has a module, named as its back end, with a `load()`."""
