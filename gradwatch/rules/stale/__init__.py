"""In these rules, an update or a read used gradient that was not meant for it."""
