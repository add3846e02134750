"""This package holds the rules about what surrounds a sound update: modes, schedules, options and loaded state."""
