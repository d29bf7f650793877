"""The data pipeline, from files to numbered microbatches.

`readers` turns files into records. `documents` turns records into tokenised rows, with `fields`, `chat` and `encode`.
`corpus` packs the rows, caches them and mixes sources. `order` chooses the rows of each microbatch.
"""
