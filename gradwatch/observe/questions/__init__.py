"""This package answers to the questions that a program asks directly. Each works with or without a watch."""
