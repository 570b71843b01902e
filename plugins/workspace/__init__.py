"""Files, search and the shell, with the sandbox that confines them."""
