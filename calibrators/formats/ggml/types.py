"""llama.cpp's block types. A weight is `d * s * value + m` or `d * s * value - m * o`, without what a type lacks."""

from dataclasses import dataclass

from calibrators.formats.elements import Element, FromMinusOne, Integer, Nonlinear, Odd, Unsigned
from calibrators.formats.ggml.codebook import Codebook
from calibrators.formats.ggml.fields import (
    Alternating,
    Bits,
    Field,
    FourBitPairs,
    Half,
    Part,
    ScatteredHalf,
    Signed,
    SixBitPairs,
    Words,
)
from calibrators.kernels.rule import Signs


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

_ENTRIES, _SIGNS, _SCALES = Words(32, (Part("q", 1, 8),)), Words(32, (Part("n", 1, 8),)), Part("s", 1, 4)
_ENTRIES_OF_FOUR, _SIGNS_AND_SCALES = Words(64, _ENTRIES.parts), Words(32, (Part("n", 4, 7), _SCALES))


def _coded(book: Codebook, run: int, scales: Odd, *fields: Field) -> BlockType:
    return BlockType(256, book, fields, run, scales)


TYPES = {
    "q2_0": BlockType(64, FromMinusOne(), (_D, Bits("q", 16, 2, 1)), 64),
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
    "iq1_s": _coded(
        Codebook(1, "IQ1_S", Signs.SHIFTED_BLOCKS),
        32,
        Odd(3),
        _D,
        _ENTRIES,
        Words(16, (Part("q", 4, 3, shift=8), Part("s", 1, 3), Part("n", 1, 1))),
    ),
    "iq1_m": _coded(
        Codebook(1, "IQ1_M", Signs.SHIFTED_VECTORS),
        16,
        Odd(3),
        _ENTRIES,
        Words(16, (Part("q", 1, 3, shift=8), Part("n", 1, 1))),
        ScatteredHalf(Words(8, (Part("s", 4, 3), Part("d", 1, 4)))),
    ),
    "iq2_xxs": _coded(
        Codebook(2, "IQ2_XXS", Signs.EVEN), 32, Odd(4, 1 / 8), _D, Alternating((_ENTRIES, _SIGNS_AND_SCALES), 4)
    ),
    "iq2_xs": _coded(
        Codebook(2, "IQ2_XS", Signs.EVEN),
        16,
        Odd(4, 1 / 8),
        _D,
        Words(64, (Part("q", 1, 9), Part("n", 1, 7))),
        Words(8, (_SCALES,)),
    ),
    "iq2_s": _coded(
        Codebook(2, "IQ2_S", Signs.FREE),
        16,
        Odd(4, 1 / 8),
        _D,
        _ENTRIES,
        _SIGNS,
        Words(8, (Part("q", 1, 2, shift=8),)),
        Words(8, (_SCALES,)),
    ),
    "iq3_xxs": _coded(Codebook(3, "IQ3_XXS", Signs.EVEN), 32, Odd(4, 1 / 4), _D, _ENTRIES_OF_FOUR, _SIGNS_AND_SCALES),
    "iq3_s": _coded(
        Codebook(3, "IQ3_S", Signs.FREE),
        32,
        Odd(4),
        _D,
        _ENTRIES_OF_FOUR,
        Words(8, (Part("q", 1, 1, shift=8),)),
        _SIGNS,
        Words(4, (_SCALES,)),
    ),
}
