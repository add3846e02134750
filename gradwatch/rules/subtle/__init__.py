"""Every gradient is applied once, yet the program does not do what its code says."""
