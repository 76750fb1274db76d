"""Import paths of public names in 0.1.0, which configs and pickles may hold."""
