"""Structured self-consistency: our instantiation of the idea of arXiv:2504.09440.

steps        what every domain reads a solution into
equations    arithmetic in prose, LaTeX and calculator marks
numerical    steps of arithmetic, recomputed and traced back to the question's numbers
premises     numbered steps that cite each other
symbolic     chains of rewrites, whose values come from `algebra` in a worker
proofs       statements, matched by their content
agreement    how far solutions share statements, transitions and derivations
credibility  from agreement and faults to the chance that a solution is right
analysis     all of that for one question
stopping     when enough solutions have been drawn
"""
