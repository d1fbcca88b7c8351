"""What runs around the work inside a container or a local process group.

The keeper starts the work, measures its memory and ends it. The work talks through its link. Both speak
`messages` over standard input and output. The end of that input is the lifeline breaking.
"""
