"""The language model: token embeddings, a stack of transformer blocks, a final norm and the LM head."""

from collections.abc import Sequence

import numpy as np

from qvl.files.gguf import GgufFile
from qvl.models.adapters import Adapters
from qvl.models.layers.block import ForwardContext
from qvl.models.layers.config import DecoderConfig
from qvl.models.layers.norm import load_norm
from qvl.models.layers.rope import Rope
from qvl.models.passes import CausalTransformer
from qvl.models.spec import Architecture
from qvl.models.weights import WeightLoader
from qvl_kernels import Compute, Matrix, Program, add, copy, gather


class _Taps:
    """Copies the inputs of some layers side by side, as a draft head's features."""

    def __init__(self, program: Program, layers: Sequence[int], tokens: int, width: int) -> None:
        self._program = program
        self.layers = layers
        self.features = program.rows(tokens, len(layers) * width) if layers else None

    def take(self, layer: int, rows: np.ndarray) -> None:
        for number, tapped in enumerate(self.layers):
            if tapped == layer and self.features is not None:
                copy(self._program, rows, to=np.split(self.features, len(self.layers), axis=1)[number])


class Decoder(CausalTransformer):
    """A decoder-only transformer loaded from a GGUF file. Its `Architecture` chooses the layers of each block."""

    def __init__(
        self,
        file: GgufFile,
        architecture: Architecture,
        compute: Compute,
        key_type: str = "f16",
        value_type: str = "f16",
        lora: Sequence[tuple[GgufFile, float]] = (),
    ) -> None:
        """Load the weights. `key_type` and `value_type` are the KV cache's; `lora` has (adapter, scale) pairs."""
        adapters = Adapters(file, lora)
        self.architecture = architecture
        weights = WeightLoader(file, adapt=adapters.applied)
        config = DecoderConfig(file, key_type, value_type)
        self.width = config.width
        self.context_length = config.integer("context_length")
        # The layers whose inputs a draft head takes as its features. `len(blocks)` means the final norm's output.
        self.taps: Sequence[int] = ()

        self.vocabulary = weights.shape("token_embd.weight")[0]
        self.token_embd = weights.embeddings("token_embd", self.width, self.vocabulary)
        factors = adapters.factors("token_embd", self.vocabulary, self.width)
        self.embedding_update = factors and (Matrix.from_floats(factors[0].T), Matrix.from_floats(factors[1]))
        blocks = [architecture.load_block(weights, config, f"blk.{layer}") for layer in range(config.layers)]
        self.deepstack = config.integer("n_deepstack_layers", 0, minimum=0, maximum=len(blocks) - 1)
        self.output_norm = load_norm(weights, config, "output_norm")
        # The LM head. A file without one has tied embeddings.
        self.output = (
            weights.matrix("output", self.width, self.vocabulary)
            if "output.weight" in weights
            else adapters.applied("output", self.token_embd)
        )
        # A reranker's file has the LM head's rows for "yes" and "no" in place of the whole head.
        self.classifier = weights.optional_floats("cls.output.weight", 2, self.width)
        self.pooling = config.integer("pooling_type", 0, minimum=0)  # how an embedding model was trained to pool
        rope = Rope.load(weights, config.heads.size, architecture.rope_axes, architecture.default_rope_base)
        weights.refuse_unused(*(f"blk.{layer}." for layer in config.draft_layers))
        adapters.refuse_unused()
        if not any(block.mixer.block_bytes for block in blocks):
            raise file.unsupported("none of its layers has attention")
        super().__init__(compute, blocks, config.heads, rope, architecture.rope_adjacent_pairs)

    def _layers(
        self,
        program: Program,
        inputs: np.ndarray,
        context: Sequence[ForwardContext],
        logit_rows: np.ndarray,
        with_features: bool,
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Record the blocks and the final norm. Deepstack features are added after the first blocks."""
        x, *deepstack = np.split(inputs, inputs.shape[1] // self.width, axis=1)
        taps = _Taps(program, self.taps if with_features else (), len(x), self.width)
        program.show("embeddings", x)
        *earlier, last = self.blocks
        for layer, block in enumerate(earlier):
            taps.take(layer, x)
            block.mixer.add_to(program, x, context[layer])
            block.feed_forward.add_to(program, x)
            if layer < len(deepstack):
                add(program, deepstack[layer], to=x)
        taps.take(len(earlier), x)
        last.mixer.add_to(program, x, context[-1])

        def final_states(rows: np.ndarray) -> np.ndarray:
            """Finish the last block for some rows. All are in the cache by now, so no other row needs them."""
            chosen = gather(program, x, rows)
            last.feed_forward.add_to(program, chosen)
            return self.output_norm(program, chosen)

        states = final_states(logit_rows)
        if len(self.blocks) in taps.layers:  # apart from `states`, so that a head does not change their rounding
            taps.take(len(self.blocks), states if len(states) == len(x) else final_states(np.arange(len(x))))
        return states, taps.features

    @property
    def bytes_per_token(self) -> int:
        """The bytes of weights that one decode step reads."""
        return sum(sublayer.bytes_per_token for block in self.blocks for sublayer in block) + self.output.blocks.nbytes

    def working_bytes(self, tokens: int) -> int:
        """Return a generous estimate of the scratch memory of one forward pass over this many tokens."""
        widest = max(sublayer.scratch_width for block in self.blocks for sublayer in block)
        return 8 * tokens * ((6 + self.deepstack + 2 * len(self.taps)) * self.width + widest)

    def compile(self, sizes: Sequence[int]) -> None:
        """Compile the kernels for passes with these numbers of tokens."""
        self._compile((1 + self.deepstack) * self.width, bool(self.taps), sizes)
