"""Binding a rank to a GPU whose driver fails."""

from helpers import refusal

from dlaunch.collectives.device import bind_rank

assert "cuInit failed: the stand-in is unwell (803)" in refusal(bind_rank)
