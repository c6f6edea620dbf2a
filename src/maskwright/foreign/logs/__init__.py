"""Reads other trainers' logs, and judges them.

`files` opens a log, `records` finds its figures by the tables in `names`, and `assembly` orders them into `curves`.
`evidence` says whether those show learning, `learning` what is wrong with them, and `messages` what the log says in
words. `verdict` sums up.
"""
