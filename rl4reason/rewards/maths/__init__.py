"""Decides whether two answers denote the same mathematical object.

notation     one spelling for what LaTeX, Unicode and program text spell in many ways
structure    lists, tuples, sets, relations, matrices and words, down to scalars
units        what follows a scalar
words        words, times, dates and numerals in a base
expressions  scalars as sympy expressions, by math-verify's parser
scalars      their exact values
precision    how many digits it takes to tell a difference from zero
regions      intervals and inequalities as sets of real numbers
comparison   when two structures are the same

The last five import sympy and can run for ever, so they belong in a worker of the grader pool.
"""
