"""What an agent is told, and the tools with which it organises its work."""
