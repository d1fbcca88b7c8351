"""Many supervised runs, scheduled by Ray and Tune.

The launcher, in the user's process, plans and shows. The dispatcher, under a keeper, is Ray's driver. Each
job is an ordinary run, supervised by a Ray worker.
"""
