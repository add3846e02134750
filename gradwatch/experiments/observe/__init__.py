"""Extra passes, which run only where the user asks for them, and leave everything as it was."""
