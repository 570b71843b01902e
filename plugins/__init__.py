"""Providers and features. Each uses only what a third-party plugin could."""
