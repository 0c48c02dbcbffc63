"""llama.cpp's block types. A weight is `d * s * value + m` or `d * s * value - m * o`, without what a type lacks."""

from dataclasses import dataclass

from calibrators.formats.elements import Element, Integer, Nonlinear, Unsigned
from calibrators.formats.ggml.fields import Bits, Field, FourBitPairs, Half, Signed, SixBitPairs


@dataclass(frozen=True)
class BlockType:
    size: int  # weights in a block
    element: Element
    fields: tuple[Field, ...]  # in the file's order
    run: int = 32  # weights that share a step
    sub_scales: Element | None = None  # the grid of `s`, and of `o`

    @property
    def nbytes(self) -> int:
        return sum(field.nbytes for field in self.fields)

    @property
    def has_offsets(self) -> bool:
        return isinstance(self.element, Unsigned)


_D, _M = Half("d"), Half("m")
_NIBBLES, _FIFTH_BITS = Bits("q", 16, 4, 16), Bits("q", 4, 1, 1, shift=4)
_K_NIBBLES, _K_PAIRS = Bits("q", 128, 4, 32), Bits("q", 64, 2, 32)

TYPES = {
    "q8_0": BlockType(32, Integer(8), (_D, Signed("q", 32))),
    "q4_0": BlockType(32, Integer(4), (_D, _NIBBLES)),
    "q4_1": BlockType(32, Unsigned(4), (_D, _M, _NIBBLES)),
    "q5_0": BlockType(32, Integer(5), (_D, _FIFTH_BITS, _NIBBLES)),
    "q5_1": BlockType(32, Unsigned(5), (_D, _M, _FIFTH_BITS, _NIBBLES)),
    "iq4_nl": BlockType(32, Nonlinear(), (_D, _NIBBLES)),
    "iq4_xs": BlockType(
        256, Nonlinear(), (_D, Bits("s", 2, 2, 1, shift=4), Bits("s", 4, 4, 1), Bits("q", 128, 4, 16)), 32, Integer(6)
    ),
    "q2_k": BlockType(256, Unsigned(2), (FourBitPairs(), _K_PAIRS, _D, _M), 16, Unsigned(4)),
    "q3_k": BlockType(
        256,
        Integer(3),
        (Bits("q", 32, 1, 32, shift=2), _K_PAIRS, Bits("s", 8, 4, 8), Bits("s", 4, 2, 4, shift=4), _D),
        16,
        Integer(6),
    ),
    "q4_k": BlockType(256, Unsigned(4), (_D, _M, SixBitPairs(), _K_NIBBLES), 32, Unsigned(6)),
    "q5_k": BlockType(
        256, Unsigned(5), (_D, _M, SixBitPairs(), Bits("q", 32, 1, 32, shift=4), _K_NIBBLES), 32, Unsigned(6)
    ),
    "q6_k": BlockType(
        256, Integer(6), (Bits("q", 128, 4, 64), Bits("q", 64, 2, 32, shift=4), Signed("s", 16), _D), 16, Integer(8)
    ),
}
