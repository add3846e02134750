"""This package holds the rules about an update, or a read of `.grad`, that uses gradient which was not meant for it."""
