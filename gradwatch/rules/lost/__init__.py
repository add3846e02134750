"""In these rules, gradient never reached the tensor that the program goes on using."""
