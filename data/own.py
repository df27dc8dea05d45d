"""A user's own graph, from files or from Python."""

from data.own_flags import add_flags, options

__all__ = ["add_flags", "options"]
