"""The program that an export works on: a graph of a few dozen operations on real arrays.

`numerics` says what each operation computes. The functions that build one also simplify it.
"""
