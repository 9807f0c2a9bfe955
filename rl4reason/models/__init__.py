"""The decoder, its weights, and Hugging Face import and export."""
