"""In these rules, the gradient arrives, and what surrounds the update is wrong."""
