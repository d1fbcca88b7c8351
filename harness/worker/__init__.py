"""What runs inside a container or a local process group.

The keeper starts the work, measures its memory and ends it. The work begins in `main`, does the task of one
role, and talks through its link. Both speak `messages` over standard input and output. The end of that input
is the lifeline breaking.
"""
