"""Files of token ids, which are read in place.

`mapped` reads ranges of a memory-mapped file, `formats` and `megatron` parse the headers, `rows` cuts the tokens into
rows, and `corpus` checks and fingerprints the files. Nothing here takes time or memory in proportion to a file's size.
"""
