"""Grades the code in a response by a row's own tests."""
