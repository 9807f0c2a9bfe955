"""Evolution strategies: training from the rewards of perturbed copies, with no gradient."""
