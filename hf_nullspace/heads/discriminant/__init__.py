"""The maths of the Gaussian head, on plain tensors: from images to statistics, and from those to a linear layer."""
