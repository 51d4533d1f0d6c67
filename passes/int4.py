"""int4: store frozen Embedding, Dense and EinsumDense weights in 4 bits, block by block."""

from shrink.runtime.packing.matrix import BLOCK

from ._frozen import FrozenWeights


class Int4(FrozenWeights):
    name = "int4"
    bits = 4
    handicap = 1.15  # it costs far more quality than the other approximations

    def describe_storage(self) -> str:
        return f"4-bit codes, in blocks of {BLOCK}"
