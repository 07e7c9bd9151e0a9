"""llama.cpp quantises a row in blocks of weights that share a scale, so a row should be a whole number of them."""

BLOCK = 32  # in Q8_0 and Q4_0
LARGE_BLOCK = 256  # in the K-quants
