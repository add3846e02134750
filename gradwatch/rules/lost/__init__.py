"""This package holds the rules about gradient, or an update, that never reaches the tensor that it is meant for."""
