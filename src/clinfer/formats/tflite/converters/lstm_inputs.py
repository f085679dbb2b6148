"""Where an LSTM's inputs are. Gates come in the order input, forget, cell, output."""

INPUT_WEIGHTS, STATE_WEIGHTS, BIASES, PROJECTION, STATE, NORM_WEIGHTS = 1, 5, 12, 16, 18, 20
PEEPHOLES = {0: 9, 1: 10, 3: 11}
