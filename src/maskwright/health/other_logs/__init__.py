"""Reads other trainers' logs, and judges them.

`records` finds the figures by the tables in `names`, and `curves` orders them. `learning` judges the curves, `messages`
reads what the log says in words, and `verdict` sums up.
"""
