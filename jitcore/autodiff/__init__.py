"""Variables, the primitives on them, and their derivatives.

Recording:   variable, tape, primitives; bodies, analysis and recording for regions.
Rules:       derivatives (element-wise), transposes (linear), control and replay (regions).
Traversing:  sweep applies the rules; traversal chooses the vertices; gradients stores the results.
"""
