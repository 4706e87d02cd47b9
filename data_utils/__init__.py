"""Files -> annotated images: readers, decoding, checks and splits. Nothing here imports torch."""
