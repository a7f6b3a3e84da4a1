"""Gram matrices, bases and projectors, in plain torch.

Names end in their shape, here and in the methods: N rows (examples, tokens or patches), I a layer's inputs, O its
outputs, K kept directions, L layers. A convolution kernel flattens to I = channels × height × width. Bases are
columns. `grad` goes into the optimiser and `update` comes out of it.
"""
