"""Window geometry and window attention. Needs only torch."""
