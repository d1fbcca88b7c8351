"""Many supervised runs, scheduled by Ray, Tune or Slurm.

Start at `lifecycle`. The launcher, in the user's process, plans and shows. The dispatcher, under a keeper, is
Ray's driver. Each job is an ordinary run, which `runner` supervises wherever its scheduler has put it.
"""
