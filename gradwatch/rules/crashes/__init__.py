"""This package holds the rules that explain an error which autograd has raised."""
