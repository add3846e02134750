"""This package holds the rules about an update that applies the right gradient with a wrong value."""
