"""Small C kernels for networks, and programs that run a list of them in one call.

Each number that they give is made by one fixed sequence of IEEE operations. So it depends neither on the
CPU's maker or vector width, nor on the threads, nor on the other rows of its batch.
"""
