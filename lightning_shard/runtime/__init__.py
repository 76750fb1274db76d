"""One model on one mesh: the order of a run, a step and a save. It knows nothing of Lightning."""
