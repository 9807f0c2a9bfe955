"""Sources of robot episodes, for Robo2VLM."""
