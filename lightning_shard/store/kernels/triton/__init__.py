"""The Triton kernel. `kernel.py` and `check.py` import the other files, and so triton, only once they need them.

Note [Triton programs do not race]
Every value has one writer. A slot belongs to the program that holds the first of its terms in sorted order, and that
program adds the terms one after another. So there are no atomics, and results repeat to the bit. Within a program,
several threads may hold copies of a value that one of them stores, so a barrier separates an update's loads from its
stores. Triton's interpreter runs one program at a time on one thread, and can show none of this.
"""
