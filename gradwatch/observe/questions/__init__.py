"""This package answers the questions that a program asks directly, through `gradwatch.why`, `terms` and `expect`. Each
works with or without a watch."""
