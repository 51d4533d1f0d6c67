"""half-weights: store frozen Embedding, Dense and EinsumDense weights in 16 bits."""

from ._frozen import FrozenWeights


class HalfWeights(FrozenWeights):
    name = "half-weights"
    after = ("int8",)
    bits = 16
    handicap = 0.95  # it changes least of all approximations

    def describe_storage(self) -> str:
        return "float16"
