"""Reads other trainers' logs, and judges them.

`records` finds the figures by the tables in `names`, and `curves` orders them. `evidence` says whether the
curves show learning, `learning` what is wrong with them, and `messages` what the log says in words. `verdict` sums up.
"""
