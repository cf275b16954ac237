"""The instruction sets that this processor runs, the widest first."""

from chvit_kernels import cpu

_ALL = ["avx512", "avx2", "baseline"]
SETS = _ALL[_ALL.index(cpu.instruction_set()) :]
