"""The contracts that plugins meet through, and the spine that implements them by default."""
