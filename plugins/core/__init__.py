"""The default implementations of the services that every agent needs."""
