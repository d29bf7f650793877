"""Context parallelism: the ranks that share a microbatch each run a slice of its tokens.

Whatever leaves the model is gathered or summed over the slices, so all these ranks compute the same loss. Only the
first of them starts the backward pass with a gradient, and every collective's backward is its true adjoint. Each rank
then holds a part of each weight's gradient, and the window adds those parts as it adds microbatches.
"""
