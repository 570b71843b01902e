"""Model providers, their wire formats, and what surrounds a request."""
