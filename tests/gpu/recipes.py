EVERY_RUN = {"add_in_order", "divide", "largest_magnitudes", "sum_squares", "adamw"}


LAYERS = EVERY_RUN | {"rms_norm", "rotate", "attention", "cross_entropy"}


ROUTING = {"sort_choices", "_grouped_matmul", "_grouped_gradient", "combine", "sum_of_choices"}


DENSE, MIXTURE = LAYERS | {"swiglu"}, LAYERS | ROUTING
