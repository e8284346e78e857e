"""The simple models that are fitted on frozen embeddings, and the scores of their predictions."""
