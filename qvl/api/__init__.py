"""The library: `load`, `Model` and `Stream`, which are thin wrappers of the engine."""
