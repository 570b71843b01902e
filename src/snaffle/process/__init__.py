"""Runs a plugin in a process of its own, as docs/runtimes.md describes. Read it in this order:

link                 calls in both directions over one socket
local, stand_in      the host's side: the plugin that stands for the real one
running              the process itself
checking             the lifecycle checker, in such a process
boot, child          the other side: a small kernel, with the real plugin in it
ends                 what each side gives to the crossings
crossings            the table of what crosses, with `tools`, `policies` and `services`
names                how classes and exceptions cross
"""
