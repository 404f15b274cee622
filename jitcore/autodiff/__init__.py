"""Automatic differentiation: a tape of vertices, and sweeps over it that trace derivatives.

Recording:   `primitives` compute `variable`s, and put vertices on the `tape`.
Rules:       `derivatives` (element-wise), `saturation`, `transposes` (linear) and `rearranging`
             (views) compute with `terms`.
Sweeps:      a `sweep` applies the rules, over a long tape in `segments`. A `traversal` stores its
             results as `gradients`, starting from `seeds`. A sweep over `spans` stores nothing.
Regions:     `region_tracing` and `body_analysis` keep the `bodies` of loops and branches, which
             `region_rules` differentiate by `replay`, keeping `states`.
Calls:       `calls` are functions that are traced once, and `call_rules` their derivatives.
             `outlining` makes a segment such a function, for a sweep or for `compaction`.
"""
