"""Scripts that measure the library and write their figures to results/."""
