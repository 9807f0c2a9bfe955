"""Scripts that start `rl4reason train` on other machines. Run them from the checkout."""
