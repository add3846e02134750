"""What a rule is, and the runner that folds the rules' results into one finding for each cause."""
