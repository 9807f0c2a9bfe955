"""Structured self-consistency: our instantiation of the idea of arXiv:2504.09440.

steps        what every domain reads a solution into
tokens       a sentence of prose or LaTeX as numbers, operators, names and words
sides        where the arithmetic around an equals sign starts and ends
trees        the exact value of that arithmetic
equations    which equalities are true, and which certainly false
givens       the question's numbers
numerical    steps of arithmetic, with their numbers traced back to the question's
premises     numbered steps that cite each other
symbolic     chains of rewrites, whose values come from `algebra` in a worker
proofs       statements, matched by their content
checking     the verdicts of a user's checker
suspects     whether a solution is flawed, and where
agreement    how far solutions share statements, transitions and derivations
credibility  from agreement and faults to the chance that a solution is right
analysis     all of that for one question
stopping     when enough solutions have been drawn
"""
