"""Models whose answer is a vector, compared with others by the cosine, as in face matching and image search."""
