"""What runs around a job inside a container or a local process group.

The keeper starts the job, measures its memory and ends it. The job talks through its link. Both speak
JSON, one object a line, over standard input and output. The end of that input is the lifeline breaking.
"""
