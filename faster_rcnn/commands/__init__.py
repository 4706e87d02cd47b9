"""One module a command: its settings, and the function that runs it."""
