"""This package says what a rule is, and folds the rules' results into one finding for each cause."""
