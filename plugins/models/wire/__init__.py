"""What adapters share: HTTP, server-sent events, error wording, and the chat-completions codec."""
