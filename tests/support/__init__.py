"""Helpers that tests of every topic share."""
