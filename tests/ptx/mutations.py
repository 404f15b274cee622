"""Deliberate faults in the GPU's code, each with a card and a workload that have to notice it.

A mutation replaces a text that occurs once in a file under jitcore/. When that code changes, give
the mutation its new text, or put another of the same kind in its place.
"""

from typing import NamedTuple


class Mutation(NamedTuple):
    file: str
    old: str
    new: str
    workload: str
    model: str = "sm_86"


ARITHMETIC, INSTRUCTIONS = "backends/cuda/arithmetic.py", "backends/cuda/instructions.py"
BARRIERS, WARPS = "lowering/barriers.py", "lowering/warps.py"


def gpu(name):
    return f"lowering/gpu/{name}.py"


MUTATIONS = {
    # Operators
    "addition subtracts": Mutation(ARITHMETIC, '"add.rn.{t}"', '"sub.rn.{t}"', "arithmetic"),
    "NaN equals all": Mutation(ARITHMETIC, '"setp.neu.{t}"', '"setp.ne.{t}"', "arithmetic"),
    "a cast rounds": Mutation(ARITHMETIC, 'f"cvt.rzi.{suffix', 'f"cvt.rni.{suffix', "arithmetic"),
    "a maximum drops NaN": Mutation(
        ARITHMETIC, "asm.assign(result, hex(dtype.encode(math.nan)), when=either)", "pass",
        "arithmetic", "sm_75"),
    "a reciprocal is rounded down": Mutation(ARITHMETIC, "int(b) + 1)", "int(b))", "arithmetic"),
    "a long shift leaves a bit": Mutation(ARITHMETIC, "amount, 64)", "amount, 65)", "arithmetic"),
    "a pair is converted crosswise": Mutation(
        ARITHMETIC, "name, high, low)", "name, low, high)", "bfloat16 network"),
    "an older card gets a newer instruction": Mutation(
        gpu("block"), "self.target.sm >= 80 and whole", "self.target.sm >= 75 and whole",
        "reductions", "sm_75"),
    # Masks and control
    "a branch is inverted": Mutation(
        INSTRUCTIONS, 'when=f"!{condition[0]}"', "when=condition[0]", "regions"),
    "one lane too many is active": Mutation(
        gpu("kernels"), "[lane < block.word(", "[lane <= block.word(", "regions"),
    "a masked load is not zero": Mutation(
        INSTRUCTIONS, "for register in results if when else ():", "for register in ():", "records"),
    "a reduction counts idle lanes": Mutation(
        "lowering/axes.py", "select(mask, term, self.neutral)", "term", "reductions"),
    "padding meets the weights": Mutation(
        gpu("matvec"), "TILE * (first + count) > length:", "False:", "padding"),
    "idle lanes reach the gradient": Mutation(
        gpu("outer"), "when(~context.scalar(mask), ", "when(context.scalar(mask), ",
        "float16 network"),
    # Barriers and fences
    "no barrier for blocks": Mutation(
        INSTRUCTIONS, 'self.do("bar.sync", *self._barrier_operands)', "pass", "reductions"),
    "no barrier for warps": Mutation(
        INSTRUCTIONS, 'self.do("bar.warp.sync", ALL_LANES)', "pass", "float16 network"),
    "no barrier between the turns of a loop": Mutation(
        BARRIERS, "self._sequence(items, together, effects.last)", "pass", "wide network"),
    "a write does not wait for reads": Mutation(
        BARRIERS, "(*_WRITES, *_READS, Mode.ATOMIC)", "(*_WRITES, Mode.ATOMIC)", "sort of 700"),
    "a read does not wait for atomics": Mutation(
        BARRIERS, "_READS, (*_WRITES, Mode.ATOMIC)", "_READS, _WRITES", "scatters"),
    "no fence before the last block reads": Mutation(
        gpu("reductions"), "block.sync(Step.FENCE)\n        last", "pass\n        last",
        "reductions"),
    "no proxy fence": Mutation(
        INSTRUCTIONS, 'self.do("fence.proxy.async.shared::cta")', "pass", "wide network", "sm_90a"),
    "copies are not committed": Mutation(
        gpu("block"), "self.sync(Step.COMMIT_COPIES)", "pass", "float16 network"),
    "products are not awaited": Mutation(
        gpu("waits"), "AWAIT_PRODUCTS, sum(", "AWAIT_PRODUCTS, 1 + sum(", "wide network", "sm_90a"),
    "a scan trusts the order of blocks": Mutation(
        gpu("scans"), "self.context.number = block.in_order_of_start()", "pass", "scans"),
    # Lanes
    "a shuffle goes the wrong way": Mutation(
        WARPS, "Shuffle.DOWN, distance", "Shuffle.UP, distance", "scatters"),
    "fields are rotated the wrong way": Mutation(
        gpu("spreading"), "count, -1)", "count, 1)", "spread_records"),
    "a scan misses a lane": Mutation(WARPS, "lane >= distance", "lane > distance", "scans"),
    "a swap is not retried": Mutation(WARPS, "(found != old))", "(found == wanted))", "scatters"),
    "subnormals are flushed": Mutation(gpu("atomics"), "= 2.0**-100", "= 0.0", "scatters"),
    "a short sort is unstable": Mutation(
        gpu("sorting"), "at < column", "at > column", "sort of 50"),
    "a tile looks back too little": Mutation(
        gpu("sorting"), "(at <= tiles)", "(at < tiles)", "sort of 19000"),
    # Fragments
    "the rows of a fragment are swapped": Mutation(
        gpu("mma"), "[(total, [top, bottom])]", "[(total, [bottom, top])]", "float16 network",
        "sm_75"),
    "a tile is not transposed": Mutation(
        INSTRUCTIONS, "{'.trans' * transposed}", "", "float16 network", "sm_120"),
    "a sum goes to the wrong column": Mutation(
        gpu("outer"), "block.lane % 4 * 2", "block.lane % 2 * 2", "float64 network"),
    "a descriptor's strides are swapped": Mutation(
        gpu("matvec"), "2 * k_step, 2 * n_step", "2 * n_step, 2 * k_step", "wide network",
        "sm_90a"),
    "a term of the split product is lost": Mutation(
        gpu("mma"), "(1, 0), (0, 1), (0, 0)", "(1, 0), (0, 0)", "float32 network"),
}  # fmt: skip
