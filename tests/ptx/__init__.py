"""A GPU made of NumPy: an interpreter of PTX text, under a stand-in for the CUDA driver.

    JITCORE_TEST_GPU=sm_86 pytest tests/coop -k cuda
    JITCORE_TEST_GPU=sm_86 python tools/fuzz.py --backend cuda
    python -m tests.ptx sm_86 script.py

It follows the PTX ISA and knows nothing of how jitcore writes code. What the ISA leaves undefined
raises a `Fault` or gives poison, which is NaN in every float type and out of range as an index.
An instruction is a row of `table.ROWS`, added by `arithmetic`, `accesses`, `warps`,
`matrices` or `bulk`.
"""
