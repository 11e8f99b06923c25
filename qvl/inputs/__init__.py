"""From messages and media to a `Prompt`: tokens, positions, and the places of media embeddings."""
