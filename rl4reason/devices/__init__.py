"""Accelerators and hosts: finding them, sharding arrays over them, and compiling for them."""
