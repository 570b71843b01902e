"""Snaffle."""
