"""Starts a daemon for a job that has none."""

from __future__ import annotations


def ensure_daemon() -> None:
    """Does nothing if a daemon answers, or if the program or its environment names a socket."""
