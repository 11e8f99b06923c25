"""The product for a few tokens, as in decoding: weights go from the file's blocks through registers, and are read once.

Inputs are packed as [batch of up to 8 tokens][span][token][record]. For float weights a record is the span's 256 floats.
For quantized ones it mirrors `formats.Groups`: four vectors of codes, then scales, then scaled sums, for each part.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from qvl_kernels.formats import PARTS, SPAN, FloatFormat, Format, QuantFormat
from qvl_kernels.isa import ISA, LANES
from qvl_kernels.kernel import Piece, kernel
from qvl_kernels.lanes import reduce_each
from qvl_kernels.products.inputs import for_byte_dot, input_span, quantize, zero_for_byte_dot
from qvl_kernels.products.matrix import Matrix, Weights
from qvl_kernels.products.output import Output
from qvl_kernels.program import Program, ceil_div
from qvl_kernels.vector import (
    F32,
    I32,
    Floats,
    Int,
    Pointer,
    Rows,
    Value,
    Variable,
    cases,
    constant,
    fma,
    join,
    loop,
    minimum,
)

BATCH = ISA.registers // 4  # tokens that share one unpacking of the weights
STRIP = 16  # rows that are finished together: one cache line of output
PIECE_BYTES = 48 << 10  # small enough that threads end together, large enough to hide the claiming
PREFETCH_DISTANCE = 4096  # bytes; hardware prefetchers stop at each page's end
PIECE_SPANS = 16  # inputs that one piece packs


def _record_words(quantized: bool) -> int:
    return 6 * LANES * PARTS if quantized else SPAN


@kernel
def pack_direct(piece: Piece, x: Rows, width: Int, packed: Floats, *, quantized: bool) -> None:
    spans = (width + SPAN - 1) // SPAN
    for unit in loop(piece.number * PIECE_SPANS, minimum((piece.number + 1) * PIECE_SPANS, x.height * spans)):
        token, number = unit // spans, unit % spans
        batch_start = token // BATCH * BATCH
        batch = minimum(x.height - batch_start, BATCH)
        record = packed + (batch_start * spans + number * batch + token % BATCH) * _record_words(quantized)
        # A last span that steps back must not count the same columns twice.
        span = input_span(piece, x.row(token), minimum(number * SPAN, width - SPAN), number * SPAN, x.width)
        if not quantized:
            record.store(0, span.load(0, SPAN))
            continue
        codes, scales, sums = quantize(span, 16)
        for part in range(PARTS):
            lanes = slice(part * LANES, (part + 1) * LANES)
            words = join(codes[lanes]).view(I32)
            fields = [*(words[quarter::4] for quarter in range(4)), scales[lanes], (sums.to(F32) * scales)[lanes]]
            for position, field in enumerate(fields):
                record.store((6 * part + position) * LANES, field)


def _add_floats(format: FloatFormat, spans: list[Pointer], records: Pointer, sums: list[list[Variable]]) -> None:
    for offset in range(0, SPAN, LANES):
        for span, row_sums in zip(spans, sums, strict=True):
            weights = format.floats(span, offset)
            for token, total in enumerate(row_sums):
                total.value = fma(weights, records.load(token * SPAN + offset, LANES), total.value)


def _add_quantized(format: QuantFormat, spans: list[Pointer], records: Pointer, sums: list[list[Variable]]) -> None:
    zero = zero_for_byte_dot(format.largest_code, format.zero)
    for part in range(PARTS):
        rows = [format.groups(span, part) for span in spans]
        offsets = [format.offsets(groups, zero) for groups in rows]
        for token in range(len(sums[0])):
            record = records + token * _record_words(True) + 6 * part * LANES
            *codes, scales, scaled_sums = (record.load(position * LANES, LANES) for position in range(6))
            for groups, offset, row_sums in zip(rows, offsets, sums, strict=True):
                dots = ISA.byte_sums(constant(I32, 0, LANES), format.largest_code)
                for weights, inputs in zip(groups.codes, codes, strict=True):
                    dots.add(for_byte_dot(weights, format.largest_code), inputs.view(I32))
                total = row_sums[token]
                if offset is not None:
                    total.value = fma(offset, scaled_sums, total.value)
                total.value = fma(dots.total().to(F32), groups.scales * scales, total.value)


def _multiply_strip(
    format: Format, weights: Weights, first: Value, packed: Pointer, tokens: int, lane_sums: Pointer
) -> None:
    """Leave a vector in lane_sums[token][row], whose lanes add up to that product."""
    together = 2 if ISA.registers == 32 or isinstance(format, FloatFormat) else 1  # rows that share each load of inputs
    span_bytes = format.bytes_of(SPAN)
    for row in loop(0, STRIP, together):
        rows = [weights.row(first + row + each) for each in range(together)]
        sums = [[Variable(constant(F32, 0, LANES)) for _ in range(tokens)] for _ in rows]
        for number in loop(0, (weights.width + SPAN - 1) // SPAN):
            (
                rows[0] + number * (together * span_bytes) + (together - 1) * weights.row_bytes + PREFETCH_DISTANCE
            ).prefetch(together * span_bytes)
            start = number * SPAN if format.block_values == SPAN else weights.span_start(number * SPAN)
            spans = [each + format.bytes_of(start) for each in rows]
            records = packed + number * (tokens * _record_words(isinstance(format, QuantFormat)))
            if isinstance(format, QuantFormat):
                _add_quantized(format, spans, records, sums)
            elif isinstance(format, FloatFormat):
                _add_floats(format, spans, records, sums)
        for each, row_sums in enumerate(sums):
            for token, total in enumerate(row_sums):
                lane_sums.store((row + each + token * STRIP) * LANES, total.value)


@kernel
def direct(piece: Piece, weights: Weights, packed: Floats, piece_rows: Int, output: Output, *, format: Format) -> None:
    lane_sums, sums = piece.scratch(F32, BATCH * STRIP * LANES), piece.scratch(F32, STRIP)
    token_words = (weights.width + SPAN - 1) // SPAN * _record_words(isinstance(format, QuantFormat))
    for first in loop(piece.number * piece_rows, minimum((piece.number + 1) * piece_rows, weights.height), STRIP):
        for batch_start in loop(0, output.rows.height, BATCH):
            batch = minimum(output.rows.height - batch_start, BATCH)
            for tokens in cases(batch, range(1, BATCH + 1)):
                _multiply_strip(format, weights, first, packed + batch_start * token_words, tokens, lane_sums)
            for token in loop(0, batch):
                for row in range(0, STRIP, LANES):
                    rows = [lane_sums.load((token * STRIP + row + each) * LANES, LANES) for each in range(LANES)]
                    sums.store(row, reduce_each(rows))
                output.write(batch_start + token, first, STRIP, sums)


@dataclass(frozen=True)
class DirectPath:
    quantized: bool

    def pack(self, program: Program, x: np.ndarray, matrix: Matrix) -> np.ndarray:
        packed = program.bytes(4 * len(x) * matrix.spans * _record_words(self.quantized))
        pieces = ceil_div(len(x) * matrix.spans, PIECE_SPANS)
        program.add(pack_direct(quantized=self.quantized), pieces, x, matrix.weights[3], packed)
        return packed

    def multiply(
        self, program: Program, packed: np.ndarray, matrix: Matrix, output: tuple[Any, ...], cost: float
    ) -> None:
        piece_rows = STRIP * ceil_div(PIECE_BYTES, STRIP * matrix.blocks.shape[1])
        pieces = ceil_div(matrix.height, piece_rows)
        program.add(direct(format=matrix.format), pieces, matrix.weights, packed, piece_rows, output, cost=cost)
